const PLOT = { width: 1072, height: 190, left: 62, top: 10, bottom: 8 };
const FLOAT16_MAX = 65504;

function drawTimes() {
  const timed = sides.filter(([, survey]) => survey.kernels.some((kernel) => kernel.seconds));
  const longest = largest(timed.flatMap(([, survey]) => survey.kernels.map((kernel) => kernel.seconds ?? 0)));
  for (const [label, survey] of timed) {
    const shown = survey.kernels.slice(0, 8), rest = survey.kernels.slice(8);
    const total = (key) => sum(rest.map((kernel) => kernel[key]));
    if (rest.length) shown.push({ op: "others", arithmetic: "convert", count: total("count"), seconds: total("seconds") });
    const bars = shown.map((kernel) => {
      const bar = make("i", { class: kernel.arithmetic, title: kernel.arithmetic });
      bar.style.width = `${Math.min(100, (100 * kernel.seconds) / longest)}%`;
      const name = make("span", {}, `${kernel.op} ×${kernel.count}`);
      return make("div", { class: "bar" }, name, make("span", {}, bar), make("span", {}, duration(kernel.seconds ?? 0)));
    });
    reveal("time").querySelector(".columns").append(make("div", {}, sides.length > 1 ? make("h3", {}, label) : "", ...bars));
  }
}

// One column for each item. `marks(item, x, width, y)` draws it, and `y` takes a value to its height.
function plot(id, items, { low, high, ticks, marks, describe, first }) {
  const section = reveal(id), details = section.querySelector(".details");
  const svg = make("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", tabindex: 0, "aria-label": id });
  const room = PLOT.height - PLOT.top - PLOT.bottom, pitch = Math.min(40, (PLOT.width - PLOT.left) / items.length);
  const y = (value) => PLOT.top + room * (1 - (Math.min(Math.max(value, low), high) - low) / (high - low));
  for (const [value, label, kind] of ticks) {
    svg.append(make("line", { class: kind ?? "rule", x1: PLOT.left, x2: PLOT.width, y1: y(value), y2: y(value) }));
    svg.append(make("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, label));
  }
  const drawn = items.flatMap((item, at) => marks(item, PLOT.left + (at + 0.5) * pitch, Math.max(pitch * 0.7, 0.6), y));
  for (const wrong of [false, true]) for (const mark of drawn) if (mark.classList.contains("wrong") === wrong) svg.append(mark);
  const cursor = svg.appendChild(make("rect", { class: "cursor", y: 0, height: PLOT.height, width: Math.max(pitch, 2) }));
  let current;
  const choose = (at) => {
    current = Math.min(Math.max(at, 0), items.length - 1);
    cursor.setAttribute("x", PLOT.left + current * pitch);
    details.textContent = printable(describe(items[current]));
  };
  svg.addEventListener("pointermove", (event) => {
    const box = svg.getBoundingClientRect();
    choose(Math.floor((((event.clientX - box.left) * PLOT.width) / box.width - PLOT.left) / pitch));
  });
  svg.addEventListener("keydown", (event) => choose(current + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0)));
  choose(first);
  section.querySelector(".plot").append(svg);
}

function drawErrors() {
  const checks = record.verification.regions;
  if (!checks.length) return;
  const levels = checks.map((check) => -number(check.sqnr_db)), wrong = checks.findIndex((check) => !check.passed);
  plot("errors", checks, {
    low: 0,
    high: 120,
    ticks: [...[0, 25, 50, 75, 100].map((value) => [value, `${value} dB`]), [120, "identical"]],
    first: wrong >= 0 ? wrong : levels.indexOf(largest(levels)),
    describe: (check) => `${check.op} ${check.node}${check.passed ? "" : " is wrong"} → ${describeRegion(check)}`,
    marks(check, x, width, y) {
      const decibels = number(check.sqnr_db), cy = y(decibels === Infinity ? 120 : Math.min(decibels || 0, 110));
      return [make("circle", { class: check.passed ? "integer" : "wrong", cx: x, cy, r: check.passed ? Math.min(3.5, 1 + width / 2) : 5 })];
    },
  });
}

function drawRanges() {
  if (!record.ranges.length) return;
  const level = (...ends) => Math.log10(largest(ends.map((end) => Math.abs(number(end)))));
  // A grid that starts at zero serves as a Relu, so what lies below it does not count.
  const reach = (range) => level(range.grid_low === 0 ? 0 : range.low, range.high);
  const levels = record.ranges.map(reach), limit = Math.log10(FLOAT16_MAX);
  const low = Math.max(-6, Math.min(0, Math.floor(-largest(levels.map((value) => -value)) - 0.2)));
  const high = Math.min(9, Math.max(5.4, Math.ceil(largest(levels))));
  const powers = Array.from({ length: 16 }, (_, at) => at - 6).filter((power) => power >= low && power <= high && power !== 5);
  plot("ranges", record.ranges, {
    low,
    high,
    ticks: [...powers.map((power) => [power, Math.abs(power) > 3 ? `1e${power}` : figure(10 ** power)]), [limit, "float16", "limit"]],
    first: levels.indexOf(largest(levels)),
    describe(range) {
      const grid = range.grid ? `${range.grid} holds ${figure(range.grid_low)} to ${figure(range.grid_high)}` : "it is not quantized";
      const clipped = range.clipped ? ` and clips ${figure(100 * range.clipped)}%` : "";
      return `${range.tensor}: ${figure(range.low)} to ${figure(range.high)}; ${grid}${clipped}`;
    },
    marks(range, x, width, y) {
      const bar = (kind, top, wide) => make("rect", { class: kind, x: x - wide / 2, width: wide, y: y(top || 0), height: y(low) - y(top || 0) });
      const top = reach(range), kind = top > limit ? "wrong" : range.clipped > 0.01 ? "float" : "integer";
      return [...(range.grid ? [bar("convert", level(range.grid_low, range.grid_high), width)] : []), bar(kind, top, Math.max(width / 2, 0.6))];
    },
  });
}

function drawBudget() {
  if (!record.budget?.tried.length || !record.scores.length) return;
  const { tried, max_drop: limit } = record.budget, share = record.scores.at(-1).unit === "share";
  const amount = (value) => (share ? `${(100 * number(value)).toFixed(1)} pt` : String(Number(number(value).toPrecision(2))));
  const drops = tried.map((plan) => number(plan.drop)).filter(Number.isFinite);
  const low = Math.min(0, ...drops), high = 1.1 * Math.max(limit, ...drops, 1e-9);
  const time = (plan) => (plan.time === null ? "" : `, at about ${plan.time.toFixed(2)} of float's time`);
  plot("budget", tried, {
    low: low - (high - low) / 8,
    high,
    ticks: [[high / 1.1, amount(high / 1.1)], [0, ""], [limit, high > 1.3 * limit ? "budget" : "", "limit"]],
    first: tried.findIndex((plan) => plan.chosen),
    describe: (plan) => `${count(plan.steps, "step")} back: a drop of ${amount(plan.drop)} ± ${amount(plan.error ?? NaN)}${time(plan)}`,
    marks(plan, x, width, y) {
      const at = number(plan.drop), error = plan.error ?? 0, kind = plan.chosen ? "integer" : at > limit ? "float" : "convert";
      return [
        make("line", { class: "edge", x1: x, x2: x, y1: y(at - error), y2: y(at + error) }),
        make("circle", { class: kind, cx: x, cy: y(at), r: plan.chosen ? 6 : 4 }),
        make("text", { x, y: PLOT.height - 2, "text-anchor": "middle" }, plan.time === null ? "" : `${plan.time.toFixed(2)}×`),
      ];
    },
  });
}

drawBudget();
drawTimes();
drawErrors();
drawRanges();
