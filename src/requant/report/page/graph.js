const GRAPH_WIDTH = 1072, MOST_LANES = 12, MOST_LABELLED = 250, MOST_ISLANDS = 8;
const graphs = sides.filter(([, survey]) => survey.nodes.length);
// Start with the last model that has something to show.
const view = { side: Math.max(0, graphs.findLastIndex(([, survey]) => survey.nodes.some((node) => node.arithmetic === "float"))), labels: null, boxes: new Map() };

// A node goes one column after its last input, in that input's lane if it is free. Columns wrap into rows.
function arrange(nodes, cell) {
  const places = new Map(), columns = [], perRow = Math.floor((GRAPH_WIDTH - 16) / cell.across);
  let open = 0;
  for (const node of nodes) {
    const last = node.inputs.map((name) => places.get(name)).filter(Boolean).sort((a, b) => b.column - a.column || a.lane - b.lane)[0];
    let column = last ? last.column + 1 : open;
    while ((columns[column] ??= new Set()).size >= MOST_LANES) column += 1;
    if (!last) open = column;
    let lane = 0;
    if (last && !columns[column].has(last.lane) && columns[column].size >= last.lane - 1) lane = last.lane;
    while (columns[column].has(lane)) lane += 1;
    columns[column].add(lane);
    places.set(node.name, { column, lane });
  }
  const tops = [cell.gap];
  for (let start = 0; start < columns.length; start += perRow) {
    const lanes = 1 + largest(columns.slice(start, start + perRow).flatMap((column) => [...column]));
    tops.push(tops.at(-1) + lanes * cell.down + cell.gap);
  }
  for (const place of places.values()) {
    place.row = Math.floor(place.column / perRow);
    place.x = 12 + (place.column % perRow) * cell.across;
    place.y = tops[place.row] + place.lane * cell.down;
  }
  return { places, height: tops.at(-1) };
}

function edge(from, to, cell) {
  const x = from.x + cell.width, y = from.y + cell.height / 2, end = to.y + cell.height / 2;
  if (from.row !== to.row) return `M${x} ${y}h7M${to.x} ${end}h-7`;
  if (to.column === from.column + 1) return `M${x} ${y}L${to.x} ${end}`;
  const above = Math.min(from.y, to.y) - cell.gap * 0.9;
  return `M${x - 3} ${from.y}C${x + 6} ${above} ${to.x - 6} ${above} ${to.x + 3} ${to.y}`;
}

// The connected sets of float nodes, slowest first.
function islandsOf(nodes) {
  const floats = nodes.filter((node) => node.arithmetic === "float");
  const parent = new Map(floats.map((node) => [node.name, node.name])), islands = new Map();
  const root = (name) => {
    while (parent.get(name) !== name) name = parent.set(name, parent.get(parent.get(name))).get(name);
    return name;
  };
  for (const node of floats) for (const name of node.inputs) if (parent.has(name)) parent.set(root(node.name), root(name));
  for (const node of floats) (islands.get(root(node.name)) ?? islands.set(root(node.name), []).get(root(node.name))).push(node);
  const measured = [...islands.values()].map((members) => ({ members, seconds: sum(members.map((node) => node.seconds)) }));
  return measured.sort((a, b) => b.seconds - a.seconds || b.members.length - a.members.length);
}

function chooseNodes(nodes) {
  const section = document.getElementById("graph"), scroller = section.querySelector(".scroller"), [first] = nodes;
  for (const box of section.querySelectorAll(".chosen")) box.classList.remove("chosen");
  for (const node of nodes) view.boxes.get(node.name).classList.add("chosen");
  const offset = view.boxes.get(first.name).getBoundingClientRect().top - scroller.getBoundingClientRect().top;
  if (offset < 0 || offset > scroller.clientHeight - 20) scroller.scrollTop += offset - 40;
  const more = nodes.length > 1 ? `, and ${nodes.length - 1} more in float` : "";
  section.querySelector(".details").textContent = printable(`${first.op} ${first.name}: ${describeNode(first)}${more}`);
}

function showNode(name) {
  const find = (side) => graphs[side][1].nodes.find((node) => node.name === name);
  if (!find(view.side)) drawGraph({ side: graphs.findIndex((_, side) => find(side)) });
  document.getElementById("graph").scrollIntoView();
  chooseNodes([find(view.side)]);
}

function drawGraph(changes = {}) {
  Object.assign(view, changes);
  const section = reveal("graph"), nodes = graphs[view.side][1].nodes, labels = view.labels ?? nodes.length <= MOST_LABELLED;
  const cell = labels ? { width: 56, height: 17, across: 66, down: 23, gap: 14 } : { width: 8, height: 8, across: 12, down: 11, gap: 8 };
  const { places, height } = arrange(nodes, cell), owners = new Map();
  const edges = nodes.flatMap((node) => node.inputs.filter((name) => places.has(name)).map((name) => edge(places.get(name), places.get(node.name), cell)));
  const svg = make("svg", { viewBox: `0 0 ${GRAPH_WIDTH} ${height}` }, make("path", { class: "edge", d: edges.join("") }));
  view.boxes.clear();
  for (const node of nodes) {
    const { x, y } = places.get(node.name);
    const box = svg.appendChild(make("rect", { class: node.arithmetic, x, y, width: cell.width, height: cell.height, rx: labels ? 4 : 2 }));
    const op = node.op.replace(/^QLinear|IntegerToFloat$/g, ""), label = op.length > 9 ? op.slice(0, 8) + "…" : op;
    if (labels) svg.append(make("text", { class: node.arithmetic, x: x + cell.width / 2, y: y + 12 }, label));
    view.boxes.set(node.name, box);
    owners.set(box, node);
  }
  svg.addEventListener("click", (event) => owners.has(event.target) && chooseNodes([owners.get(event.target)]));
  section.querySelector(".scroller").replaceChildren(svg);
  section.querySelector(".details").textContent = "";
  const [side, { name }] = graphs[view.side], other = record.command === "optimize" && side === "Before" && graphs.length === 1;
  const role = record.command !== "optimize" ? "" : side === "Before" ? "the original, " : "the result, ";
  section.querySelector("h2").textContent = printable(`Graph of ${role}${name}`);
  section.querySelector(".caption").textContent = other ? `The ${record.format} result is not drawn. The colours are those of the original, before any rewrite.` : "";
  const switches = graphs.map(([label], side) => button(label, () => drawGraph({ side }), { "aria-pressed": side === view.side }));
  const labeller = button("Labels", () => drawGraph({ labels: !labels }), { "aria-pressed": labels });
  const legend = make("span", { class: "legend" }, ...["integer", "float"].flatMap((kind) => [make("i", { class: kind }), kind]));
  section.querySelector(".controls").replaceChildren(...(graphs.length > 1 ? switches : []), labeller, legend);
  const islands = islandsOf(nodes);
  const links = islands.slice(0, MOST_ISLANDS).map(({ members, seconds }) => {
    const label = `${members[0].op}${members.length > 1 ? ` +${members.length - 1}` : ""}${seconds ? ", " + duration(seconds) : ""}`;
    return button(label, () => chooseNodes(members));
  });
  section.querySelector(".islands").replaceChildren(make("b", {}, count(islands.length, "float island")), ...links);
}

if (graphs.length) drawGraph();
