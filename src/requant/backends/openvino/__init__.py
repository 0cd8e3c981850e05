"""OpenVINO: remedies for what it computes wrongly without a word."""

from requant.backends.openvino.emulation import protect_emulated_pairs
from requant.backends.openvino.pair_sums import separate_products
from requant.passes.manager import Step
from requant.runtimes import openvino
from requant.verification.runtime import Runtime

# It takes a Q and a DQ for one op.
RUNTIME = Runtime("openvino", openvino.load, needs_whole_pairs=True, timed=True, threaded=True)
KEYED: Step = (separate_products, protect_emulated_pairs)
