const PAGE_ROWS = 50;

function tableRows() {
  const nodes = graphs.length ? graphs.at(-1)[1].nodes : [];
  // A result that is no ONNX model has no graph, so the nodes are then the original's.
  const nodeKind = graphs.length && graphs.at(-1)[1] === record.before && record.after ? "original node" : "node";
  const told = (finding) => [finding.message, ...finding.notes, finding.help].filter(Boolean).join("; ");
  return [
    ...record.findings.map((finding) => [finding.severity, finding.code, finding.node, told(finding)]),
    ...record.rewrites.map((rewrite) => [rewrite.fidelity, rewrite.name, rewrite.node, rewrite.detail]),
    ...record.withheld.map((rewrite) => ["withheld", rewrite.name, rewrite.node, rewrite.allow ? `needs --allow ${rewrite.allow}` : "refused by --exact"]),
    ...record.verification.regions.map((check) => [check.passed ? "region" : "wrong", check.op, check.node, describeRegion(check)]),
    ...nodes.map((node) => [nodeKind, node.op, node.name, describeNode(node)]),
  ].map((cells) => ({ cells, text: cells.join(" ").toLowerCase() }));
}

function setUpTable() {
  const rows = tableRows();
  if (!rows.length) return;
  const section = reveal("records"), drawn = new Set(graphs.flatMap(([, survey]) => survey.nodes.map((node) => node.name)));
  const [search, kinds, status, body, more] = ["input", "select", ".muted", "tbody", ".more"].map((part) => section.querySelector(part));
  kinds.append(...[...new Set(rows.map((row) => row.cells[0]))].map((kind) => make("option", {}, kind)));

  function draw(limit) {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = rows.filter((row) => (!kinds.value || row.cells[0] === kinds.value) && words.every((word) => row.text.includes(word)));
    body.replaceChildren(...found.slice(0, limit).map(({ cells: [kind, what, where, detail] }) => {
      const place = drawn.has(where) ? button(where, () => showNode(where), { title: "Show in the graph" }) : where;
      return make("tr", {}, make("td", {}, kind), make("td", {}, what), make("td", { class: "name" }, place), make("td", {}, detail));
    }));
    status.textContent = `${found.length.toLocaleString("en")} of ${count(rows.length, "row")}`;
    more.hidden = found.length <= limit;
  }

  search.addEventListener("input", () => draw(PAGE_ROWS));
  kinds.addEventListener("change", () => draw(PAGE_ROWS));
  more.addEventListener("click", () => draw(body.children.length + 10 * PAGE_ROWS));
  for (const link of document.querySelectorAll("[data-search]")) {
    link.addEventListener("click", () => {
      [search.value, kinds.value] = [link.dataset.search, ""];
      draw(PAGE_ROWS);
      section.scrollIntoView();
    });
  }
  draw(PAGE_ROWS);
}

setUpTable();
