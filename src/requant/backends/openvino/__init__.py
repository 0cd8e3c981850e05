"""OpenVINO: remedies for what it computes wrongly without a word."""
