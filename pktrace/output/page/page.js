"use strict";
// Every string comes from the traced host, so it only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace-data").textContent);
const packets = JSON.parse(byId("packet-data").textContent).sort((a, b) => a.id - b.id);
const packetById = new Map(packets.map((packet) => [packet.id, packet]));
const number = (value) => value.toLocaleString("en");

const PAGE = 500;
const MAX_ROUTES = 40;
const COLUMN = 116, ROW = 26, TURN = 12, TOP = 48, LEFT = 64, CHARACTER = 7.3;
const state = { route: null, packet: null, rows: PAGE };

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function replaceChildren(parent, nodes) {
  parent.replaceChildren();
  for (const node of nodes) parent.append(node);
}

function onActivate(node, action) {
  node.setAttribute("tabindex", 0);
  node.addEventListener("click", action);
  node.addEventListener("keydown", (event) => event.key === "Enter" && action());
  return node;
}

function caption(text, x, y, width, style) {
  const room = Math.floor(width / CHARACTER);
  const shown = text.length > room ? text.slice(0, room - 1) + "\u2026" : text;
  return svg("text", { x, y, "text-anchor": "middle", class: style }, shown, svg("title", {}, text));
}

// Namespace -> device -> column. The longest route goes first, so that most lines run straight.
function columnsOf(routes) {
  const namespaces = new Map();
  for (const route of [...routes].sort((a, b) => b.stops.length - a.stops.length || a.id - b.id)) {
    for (const [netns, dev] of route.stops) {
      if (!namespaces.has(netns)) namespaces.set(netns, new Map());
      namespaces.get(netns).set(dev, 0);
    }
  }
  let count = 0;
  for (const devices of namespaces.values()) for (const dev of devices.keys()) devices.set(dev, count++);
  return [namespaces, count];
}

// The line steps down wherever the packet turns back, so that it never runs over itself.
function drawLine(xs, top, tone) {
  let y = top + ROW / 2, heading = 0, line = `M${xs[0]} ${y}`;
  const dots = [svg("circle", { cx: xs[0], cy: y, r: 3.5 })];
  for (let stop = 1; stop < xs.length; stop++) {
    const from = xs[stop - 1], to = xs[stop], direction = Math.sign(to - from);
    if (direction * heading < 0) line += `V${(y += TURN)}`;
    heading = direction || heading;
    const tip = to - direction * (COLUMN / 2 - 4), tail = tip - direction * 7;
    line += `H${to}M${tail} ${y - 4}L${tip} ${y}L${tail} ${y + 4}M${to} ${y}`;
    dots.push(svg("circle", { cx: to, cy: y, r: 3.5 }));
  }
  const x = xs[xs.length - 1];
  dots[dots.length - 1] = tone === "bad"
    ? svg("path", { class: "cross", d: `M${x - 6} ${y - 6}l12 12m0 -12l-12 12` })
    : svg("circle", { class: "end", cx: x, cy: y, r: 5 });
  return [[svg("path", { d: line }), ...dots], y + ROW / 2];
}

function drawPaths() {
  const urgency = (route) => ["bad", "warn", "good", "plain"].indexOf(route.tone);
  const routes = [...trace.routes].sort((a, b) => urgency(a) - urgency(b) || b.count - a.count).slice(0, MAX_ROUTES);
  const undrawn = trace.total - routes.reduce((sum, route) => sum + route.count, 0);
  byId("paths-note").textContent = !trace.total ? "No packet matched the filter."
    : `Click one to list its packets.${undrawn ? ` ${number(undrawn)} packets on rarer paths are not drawn.` : ""}`;
  if (!routes.length) return;

  const [namespaces, columns] = columnsOf(routes);
  const centre = (column) => LEFT + (column + 0.5) * COLUMN;
  const right = LEFT + columns * COLUMN + 8;
  const width = right + CHARACTER * Math.max(...routes.map((route) => route.label.length)) + 16;
  let bottom = TOP;
  const lines = routes.map((route) => {
    const top = bottom, y = top + ROW / 2 + 4;
    let shapes;
    [shapes, bottom] = drawLine(route.stops.map(([netns, dev]) => centre(namespaces.get(netns).get(dev))), top, route.tone);
    const group = svg("g", { class: `route ${route.tone}`, role: "button", "aria-pressed": false },
      svg("rect", { x: 0, y: top, width, height: bottom - top }),
      svg("text", { x: LEFT - 10, y, "text-anchor": "end" }, number(route.count)),
      svg("text", { x: right, y }, route.label), ...shapes);
    return onActivate(group, () => {
      state.route = state.route === route.id ? null : route.id;
      for (const line of lines) line.setAttribute("aria-pressed", line === group && state.route !== null);
      narrow();
    });
  });

  const drawing = svg("svg", { width, height: bottom + 6 });
  for (const [netns, devices] of namespaces) {
    const x = LEFT + Math.min(...devices.values()) * COLUMN, span = devices.size * COLUMN;
    drawing.append(
      svg("rect", { class: "namespace", x: x + 3, y: 0, width: span - 6, height: bottom + 6, rx: 6 }),
      caption(netns, x + span / 2, 18, span - 8, "heading"));
    for (const [dev, column] of devices) {
      drawing.append(
        caption(dev, centre(column), 36, COLUMN - 6, "plain"),
        svg("line", { class: "lane", x1: centre(column), x2: centre(column), y1: TOP - 4, y2: bottom }));
    }
  }
  drawing.append(...lines);
  byId("paths").append(drawing);
}

function searchText(packet) {
  packet.searchText ??= [
    `#${packet.id}`, packet.time, packet.text, packet.verdict, ...packet.details, ...packet.notes,
    trace.routes[packet.route]?.label, ...packet.hops.map(([site]) => trace.sites[site].slice(0, 2).join(" ")),
  ].join(" ").toLowerCase();
  return packet.searchText;
}

function listPackets() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = packets.filter((packet) =>
    (state.route === null || packet.route === state.route) &&
    (!byId("drops").checked || packet.tone === "bad") &&
    words.every((word) => searchText(packet).includes(word)));
  byId("count").textContent = `${number(found.length)} of ${number(trace.total)}`;
  byId("more").hidden = found.length <= state.rows;
  replaceChildren(byId("packets"), found.slice(0, state.rows).map((packet) => onActivate(
    html("tr", { "data-id": packet.id, class: packet === state.packet ? "chosen" : "" },
      html("td", { class: "number" }, packet.id), html("td", {}, packet.time),
      html("td", { class: "wide" }, packet.text),
      html("td", { class: packet.tone }, packet.kind + (packet.complete ? "" : " (incomplete)"))),
    () => choose(packet))));
}

function narrow() {
  state.rows = PAGE;
  listPackets();
}

function listHops() {
  const packet = state.packet;
  const decisive = packet.hops.map(([site]) => trace.sites[site][1]).lastIndexOf(packet.at);
  const rows = [];
  let lastPlace = null;
  packet.hops.forEach(([site, offset, cpu, length, remark], index) => {
    const [place, name, landmark] = trace.sites[site];
    const moved = place !== lastPlace;
    if (!(byId("every-hop").checked || landmark || moved || remark || index === decisive)) return;
    lastPlace = place;
    rows.push(html("tr", { class: `${moved ? "moved" : ""} ${index === decisive ? packet.tone : ""}` },
      html("td", {}, moved ? place : ""), html("td", { class: "number" }, (offset / 1000).toFixed(1)),
      html("td", { class: "wide" }, remark ? `${name} ${remark}` : name),
      html("td", { class: "number" }, cpu), html("td", { class: "number" }, length)));
  });
  byId("hop-count").textContent = `Show all ${number(packet.hops.length)} hops`;
  replaceChildren(byId("hops"), rows);
}

function choose(packet) {
  state.packet = packet;
  for (const row of byId("packets").children) row.classList.toggle("chosen", row.dataset.id === `${packet.id}`);
  const children = packets.filter((other) => other.parent === packet.id).map((child) => [`child #${child.id}`, child.id]);
  const ties = [...packet.ties, ...children].map(([text, id]) => {
    if (!packetById.has(id)) return `${text} (not listed) `;
    const link = html("a", { href: `#${id}` }, text);
    link.addEventListener("click", () => choose(packetById.get(id)));
    return link;
  });
  byId("detail").hidden = false;
  byId("title").textContent = `#${packet.id} ${packet.text}`;
  replaceChildren(byId("story"), [
    html("p", { class: packet.tone }, packet.verdict),
    ...packet.details.map((line) => html("p", {}, line)),
    ...packet.notes.map((line) => html("p", { class: "plain" }, line)),
    html("p", { class: "warn" }, packet.complete ? "" : "INCOMPLETE: events were lost, so hops may be missing."),
    html("p", {}, ...ties),
  ]);
  listHops();
}

byId("summary").textContent = trace.summary;
byId("summary").className = trace.complete ? "" : "warn";
replaceChildren(byId("headers"), trace.headers.map((line) => html("p", {}, line)));
replaceChildren(byId("warnings"), trace.warnings.map((line) => html("li", {}, line)));
byId("calls").hidden = !trace.calls.length;
byId("calls").append(...trace.calls.map((call) =>
  html("div", {}, html("p", { class: call.tone }, call.text), ...call.details.map((line) => html("p", {}, line)))));
byId("search").addEventListener("input", narrow);
byId("drops").addEventListener("change", narrow);
byId("every-hop").addEventListener("change", listHops);
byId("more").addEventListener("click", () => {
  state.rows += PAGE;
  listPackets();
});
drawPaths();
listPackets();
const first = packetById.get(Number(location.hash.slice(1))) ?? packets.find((each) => each.tone === "bad") ?? packets[0];
if (first) choose(first);
