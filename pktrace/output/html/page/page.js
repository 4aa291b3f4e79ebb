"use strict";
// Every string comes from the traced host, so it only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace-data").textContent);
const packets = JSON.parse(byId("packet-data").textContent).sort((a, b) => a.id - b.id);
const packetById = new Map(packets.map((packet) => [packet.id, packet]));
const conversationById = new Map(trace.conversations.map((conversation) => [conversation.id, conversation]));
const number = (value) => value.toLocaleString("en");
const timeOf = ({ date, time }) => trace.dated ? `${date} ${time}` : time;

const PAGE = 500;
const MAX_ROUTES = 40;
const COLUMN = 84, MAX_SPAN = 300, LADDER = 720, ROW = 26, TURN = 12, TOP = 44, CHARACTER = 7.3;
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

// Gives each group (a name, and the names of its lanes) its place, with room for its name.
function arrange(groups, column = COLUMN) {
  let width = 0;
  const placed = groups.map(([name, lanes]) => {
    const needed = (text) => Math.min(text.length * CHARACTER + 16, MAX_SPAN);
    const x = width, span = Math.max(needed(name), lanes.length * Math.max(column, ...lanes.map(needed)));
    width += span;
    const room = span / lanes.length;
    return { name, x, span, lanes: lanes.map((lane, index) => ({ name: lane, x: x + (index + 0.5) * room, room })) };
  });
  return { groups: placed, width };
}

function chartRow(layout, attributes, label, height, shapes) {
  const bands = layout.groups.map(({ x, span }) =>
    svg("rect", { class: "namespace", x: x + 3, width: span - 6, height: "100%" }));
  const drawing = html("div", { class: "drawing" }, svg("svg", {}, ...bands, ...shapes));
  Object.assign(drawing.style, { width: `${layout.width}px`, minHeight: `${height}px` });
  return html("div", { ...attributes, class: `row ${attributes.class}` }, html("div", { class: "label" }, ...label), drawing);
}

const laneLines = (layout) => layout.groups.flatMap((group) =>
  group.lanes.map(({ x }) => svg("line", { class: "lane", x1: x, x2: x, y2: "100%" })));

const chartHeading = (layout) => chartRow(layout, { class: "top" }, [], TOP, layout.groups.flatMap((group) => [
  caption(group.name, group.x + group.span / 2, 18, group.span - 8, "heading"),
  ...group.lanes.map((lane) => caption(lane.name, lane.x, 36, lane.room - 6, "plain")),
]));

const labelOf = (figure, text, remark) => [
  html("span", { class: "number" }, figure),
  html("span", {}, html("span", { class: "what" }, text), " ", html("small", {}, remark)),
];

// On a wide chart, the first cross would be out of sight.
function revealCross(chart) {
  chart.scrollTo(0, 0);
  const cross = chart.querySelector(".cross");
  if (cross) chart.scrollLeft = cross.getBoundingClientRect().right + COLUMN - chart.getBoundingClientRect().right;
}

// The line steps down wherever the packet turns back, so that it never runs over itself.
function drawLine(xs, tone) {
  let y = ROW / 2, heading = 0, line = `M${xs[0]} ${y}`;
  const dots = [svg("circle", { cx: xs[0], cy: y, r: 3.5 })];
  for (let stop = 1; stop < xs.length; stop++) {
    const from = xs[stop - 1], to = xs[stop], direction = Math.sign(to - from);
    if (direction * heading < 0) line += `V${(y += TURN)}`;
    heading = direction || heading;
    const tip = (from + to) / 2 + direction * 4, tail = tip - direction * 7;
    line += `H${to}M${tail} ${y - 4}L${tip} ${y}L${tail} ${y + 4}M${to} ${y}`;
    dots.push(svg("circle", { cx: to, cy: y, r: 3.5 }));
  }
  const x = xs[xs.length - 1];
  dots[dots.length - 1] = tone === "bad"
    ? svg("path", { class: "cross", d: `M${x - 6} ${y - 6}l12 12m0 -12l-12 12` })
    : svg("circle", { class: "end", cx: x, cy: y, r: 5 });
  return [[svg("path", { d: line }), ...dots], y + ROW / 2];
}

// The devices of each namespace. The longest route goes first, so that most lines run straight.
function devicesOf(routes) {
  const namespaces = new Map();
  for (const route of [...routes].sort((a, b) => b.stops.length - a.stops.length || a.id - b.id)) {
    for (const [netns, dev] of route.stops) namespaces.set(netns, (namespaces.get(netns) ?? new Set()).add(dev));
  }
  return [...namespaces].map(([netns, devices]) => [netns, [...devices]]);
}

function drawPaths() {
  const urgency = (route) => ["bad", "warn", "good", "plain"].indexOf(route.tone);
  const routes = [...trace.routes].sort((a, b) => urgency(a) - urgency(b) || b.count - a.count).slice(0, MAX_ROUTES);
  const undrawn = trace.total - trace.asides - routes.reduce((sum, route) => sum + route.count, 0);
  byId("paths-note").textContent = !trace.total ? "No packet matched the filter."
    : `Click one to list its packets.${undrawn ? ` ${number(undrawn)} packets on rarer paths are not drawn.` : ""}`;
  if (!routes.length) return;

  const layout = arrange(devicesOf(routes));
  const centre = ([netns, dev]) =>
    layout.groups.find((group) => group.name === netns).lanes.find((lane) => lane.name === dev).x;
  const rows = routes.map((route) => {
    const [shapes, height] = drawLine(route.stops.map(centre), route.tone);
    const row = chartRow(layout, { class: `route ${route.tone}`, role: "button", "aria-pressed": false },
      labelOf(number(route.count), route.label, `in ${route.stops.at(-1)[0]}`), height, [...laneLines(layout), ...shapes]);
    return onActivate(row, () => {
      state.route = state.route === route.id ? null : route.id;
      for (const each of rows) each.setAttribute("aria-pressed", each === row && state.route !== null);
      narrow();
    });
  });
  byId("paths").append(chartHeading(layout), ...rows);
  revealCross(byId("paths"));
}

function timeBar(shares) {
  return html("div", { class: "bar", role: "img", "aria-label": shares.map((share) => share.text).join(", ") },
    ...shares.map((share) => {
      const piece = html("span", { class: `spent-${share.kind}`, title: `${share.text}, ${share.time}` });
      piece.style.flexGrow = 1000 * share.part;
      return piece;
    }));
}

const isVisible = (share) => share.part >= 0.005;
const timeLegend = (shares) => html("ul", { class: "legend" }, ...shares.filter(isVisible).map((share) =>
  html("li", {}, html("i", { class: `spent-${share.kind}` }), share.text, " ", html("small", {}, share.time))));

// The bytes so far as a line, and under it a column for what was sent again since the point before.
function progressChart({ title, losses, end, points }) {
  const size = points.at(-1)[1];
  const line = `M0 100${points.map(([x, bytes]) => `L${x} ${100 - 100 * bytes / size}`).join("")}H100`;
  const spans = points.map(([x, , resent], index) => {
    const [since, , before] = points[index - 1] ?? [0, 0, 0];
    return { since, x, resent: resent - before };
  }).filter((span) => span.resent > 0);
  const most = Math.max(...spans.map((span) => span.resent));
  const plot = (name, label, ...shapes) => html("div", { class: name },
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label }, ...shapes));
  const columns = spans.map(({ since, x, resent }) => {
    const height = 15 + 85 * resent / most, width = Math.min(Math.max(x - since - 0.3, 0.4), 2);
    return svg("rect", { x: Math.max(x - width, 0), width, y: 100 - height, height },
      svg("title", {}, `${number(resent)} bytes sent again`));
  });
  return html("figure", {},
    html("figcaption", {}, title, losses && ", ", html("span", { class: "bad" }, losses)),
    plot("bytes", title, svg("path", { class: "area", d: `${line}V100Z` }), svg("path", { d: line })),
    ...(columns.length ? [plot("losses", losses, ...columns)] : []),
    html("p", { class: "axis plain" }, html("span", {}, "0"), html("span", {}, end)));
}

function drawTime({ figures, shares, progress }) {
  byId("figures").textContent = figures;
  replaceChildren(byId("spent"), shares.length ? [timeBar(shares), timeLegend(shares)] : []);
  replaceChildren(byId("progress"), progress.map(progressChart));
}

function drawLadder(conversation) {
  for (const row of byId("conversations").children) row.classList.toggle("chosen", row.dataset.id === `${conversation.id}`);
  byId("ladder-title").textContent = conversation.text;
  byId("ladder-note").textContent = conversation.note;
  drawTime(conversation);
  const lanes = conversation.lanes.map(([name, remark]) => [name, [remark]]);
  const layout = arrange(lanes, Math.max(COLUMN, LADDER / Math.max(lanes.length, 3)));
  const rows = conversation.rungs.flatMap((rung) => {
    const xs = rung.lanes.map((lane) => layout.groups[lane].lanes[0].x);
    const [shapes, height] = xs.length ? drawLine(xs, rung.tone) : [[], ROW];
    const row = chartRow(layout, { class: `rung ${rung.tone}` },
      labelOf(rung.time, rung.text, rung.remark), height, [...laneLines(layout), ...shapes]);
    if (packetById.has(rung.id)) onActivate(row, () => goToPacket(rung.id));
    if (!rung.pause) return [row];
    return [chartRow(layout, { class: "pause plain" }, labelOf("\u22ee", rung.pause, ""), ROW, laneLines(layout)), row];
  });
  replaceChildren(byId("ladder"), [chartHeading(layout), ...rows]);
  revealCross(byId("ladder"));
}

function listConversations() {
  if (!trace.conversations.length) return;
  byId("talk").hidden = false;
  byId("conversations-note").textContent = trace.conversations_note;
  replaceChildren(byId("conversations"), trace.conversations.map((conversation) => onActivate(
    html("tr", { "data-id": conversation.id },
      html("td", {}, timeOf(conversation)), html("td", { class: "wide" }, conversation.text),
      html("td", { class: conversation.tone }, conversation.outcome),
      html("td", { class: "spent" }, ...conversation.shares.slice(0, 1).flatMap((largest) =>
        [timeBar(conversation.shares), largest.text])),
      html("td", { class: "number" }, number(conversation.packets))),
    () => drawLadder(conversation))));
  drawLadder(conversationById.get(trace.findings[0]?.conversations[0]) ?? trace.conversations[0]);
}

function goToPacket(id) {
  choose(packetById.get(id));
  byId("detail").scrollIntoView({ block: "nearest" });
}

function goToConversation(id) {
  drawLadder(conversationById.get(id));
  byId("talk").scrollIntoView();
}

function link(text, href, action) {
  const node = html("a", { href }, text);
  node.addEventListener("click", action);
  return node;
}

function listFindings() {
  byId("answer").textContent = trace.answer;
  byId("answer").className = trace.tone;
  document.title = `pktrace: ${trace.findings[0]?.headline ?? trace.answer}`;
  replaceChildren(byId("findings"), trace.findings.map((finding) => html("li", { tabindex: -1 },
    html("h3", {}, finding.headline),
    html("p", {}, finding.explanation),
    ...(finding.rule ? [html("p", {}, html("code", {}, finding.rule))] : []),
    ...finding.decisions.map(([text, isBlamed]) =>
      html("p", { class: isBlamed ? "decision blamed" : "decision" }, html("code", {}, text))),
    ...(finding.check ? [html("p", { class: "check" }, "check: ", html("code", {}, finding.check))] : []),
    html("p", { class: "plain" }, finding.count,
      ...finding.examples.filter((id) => packetById.has(id)).map((id) => link(`#${id}`, `#${id}`, () => goToPacket(id))),
      ...finding.conversations.filter((id) => conversationById.has(id)).slice(0, 1).map((id) =>
        link("show the conversation", "#talk", () => goToConversation(id)))))));
}

// The page's policy allows no style attribute. Sizes are in percent.
function placed(node, sizes) {
  for (const [name, size] of Object.entries(sizes)) node.style[name] = `${size}%`;
  return node;
}

function drawTimeline() {
  const { period, labels, columns, marks } = trace.timeline;
  byId("period").textContent = period;
  if (!marks.length) return;
  const grid = () => labels.map(([left, , date], index) =>
    placed(html("i", { class: date && index ? "grid day" : "grid" }), { left }));
  const row = (name, label, shapes) =>
    html("div", { class: `when ${name}` }, html("span", { title: label }, label), html("div", { class: "track" }, ...shapes));
  // In a narrow window there is room for every other label, counted from a new day's.
  const lastDated = labels.map(([, , date]) => Boolean(date)).lastIndexOf(true);
  const scale = labels.map(([left, time, date], index) => placed(
    html("time", { class: (index - lastDated) % 2 ? "minor" : "" }, html("b", {}, date), "\n", time), { left }));
  const most = Math.max(...columns.map(([, , count]) => count));
  const traffic = columns.flatMap(([left, right, count, dropped]) => {
    const title = `packets: ${number(count)}, dropped: ${number(dropped)}`;
    const column = (name, size) =>
      placed(html("i", { class: name, title }), { left, width: right - left, height: 12 + 88 * size / most });
    return [column("column", count), ...(dropped ? [column("column dropped", dropped)] : [])];
  });
  const rows = marks.map((spans, index) => onActivate(
    row("finding", `${index + 1}. ${trace.findings[index].cause}: ${trace.findings[index].headline}`, [...grid(),
      ...spans.map(([left, right, title]) => placed(html("i", { class: "mark", title }), { left, width: right - left }))]),
    () => byId("findings").children[index].focus()));
  byId("timeline").hidden = false;
  byId("timeline").append(row("scale", "Time (UTC)", scale),
    ...(columns.length ? [row("traffic", "Packets, with drops in red", [...grid(), ...traffic])] : []), ...rows);
}

function searchText(packet) {
  packet.searchText ??= [
    `#${packet.id}`, timeOf(packet), packet.text, packet.verdict, ...packet.details, ...packet.notes,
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
      html("td", { class: "number" }, packet.id), html("td", {}, timeOf(packet)),
      html("td", { class: "wide" }, packet.text),
      html("td", { class: packet.tone }, packet.kind + (packet.sure ? "" : " (incomplete)"))),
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
    return link(text, `#${id}`, () => choose(packetById.get(id)));
  });
  byId("detail").hidden = false;
  byId("title").textContent = `#${packet.id} ${packet.text}`;
  replaceChildren(byId("story"), [
    html("p", { class: packet.tone }, packet.verdict),
    ...packet.details.map((line) => html("p", {}, line)),
    ...packet.notes.map((line) => html("p", { class: "plain" }, line)),
    html("p", { class: "warn" }, packet.complete ? "" : "INCOMPLETE: pktrace may have missed some of its hops."),
    html("p", {}, ...ties),
  ]);
  listHops();
}

byId("summary").textContent = trace.summary;
byId("summary").className = trace.complete ? "" : "warn";
replaceChildren(byId("headers"), trace.headers.map((line) => html("p", {}, line)));
replaceChildren(byId("notes"), trace.notes.map((line) => html("li", {}, `Note: ${line}`)));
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
listFindings();
drawTimeline();
listConversations();
drawPaths();
listPackets();
const asked = packetById.get(Number(location.hash.slice(1) || NaN));
const first = packetById.get(trace.findings[0]?.examples[0]) ?? packets.find((each) => each.tone === "bad") ?? packets[0];
if (asked) goToPacket(asked.id);
else if (first) choose(first);
