"use strict";
// Points are complex numbers [x, y] in the Poincare disk. The view slides the point `centre` to the middle.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = document.querySelector("canvas"), pen = canvas.getContext("2d");
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#B07A00", "#3E93C6"];
const GREY = "#7d8590", INK = "#1c2430";
const PAGE = 60, RIM = 1 - 1e-10;

const nodes = data.names.map((name, id) => ({id, name: name || "All photos", at: data.points[id], children: []}));
const categories = nodes.length - 1;
// The photos whose answer is the root get a node of their own there, so that they can be opened apart from the rest.
const unplaced = {id: nodes.length, name: "Not placed", at: [0, 0], children: [], colour: GREY};
if (data.photos.some(photo => !photo.node)) nodes.push(unplaced);
for (const node of nodes) {
  Object.assign(node, {photos: [], depth: 0});
  if (!node.id) continue;
  node.parent = nodes[data.parents[node.id] ?? 0];
  node.depth = node.parent.depth + 1;
  node.parent.children.push(node);
}
const photos = data.photos.map(photo => ({...photo, node: photo.node ? nodes[photo.node] : unplaced}));
photos.sort((a, b) => (a.node === unplaced) - (b.node === unplaced) || b.node.depth - a.node.depth || b.mass - a.mass);
for (const photo of photos) for (let node = photo.node; node; node = node.parent) node.photos.push(photo);
let branches = 0;
for (const node of nodes) {
  // A branch gets a colour of its own once it holds under half of the tree.
  const size = branch => branch.children.reduce((sum, child) => sum + size(child), 1);
  node.colour ??= node.parent?.colour ?? (2 * size(node) < nodes.length ? COLOURS[branches++ % COLOURS.length] : null);
}

let centre = [0, 0], current = nodes[0], chosen = null, shown = photos, listed = PAGE;
let targets = [], frame = 0, flight = 0, width = 0, height = 0, radius = 1;

// Geometry

const times = ([a, b], [c, d]) => [a * c - b * d, a * d + b * c];
const scaled = ([x, y], factor) => [x * factor, y * factor];
const length = ([x, y]) => Math.sqrt(x * x + y * y);
const within = (z, limit) => scaled(z, Math.min(1, limit / length(z)));

// (z + c) / (1 + conj(c) z): the motion along a geodesic that takes the origin to c.
function slide([x, y], [cx, cy]) {
  const re = 1 + cx * x + cy * y, im = cx * y - cy * x;
  return scaled(times([x + cx, y + cy], [re, -im]), 1 / (re * re + im * im));
}

function along(from, to, share) {
  const way = within(slide(to, scaled(from, -1)), 1 - 1e-15), far = length(way);
  return far ? slide(scaled(way, Math.tanh(share * Math.atanh(far)) / far), from) : from;
}

// The centre under which the point z is seen at p.
function centreFor(z, p) {
  const both = times(z, p), gap = [z[0] - p[0], z[1] - p[1]], turned = times(both, [gap[0], -gap[1]]);
  return scaled([gap[0] + turned[0], gap[1] + turned[1]], 1 / (1 - length(both) ** 2));
}

const seen = z => slide(z, scaled(centre, -1));
const pixel = ([x, y]) => [width / 2 + radius * x, height / 2 - radius * y];
const room = z => Math.max(0, 1 - length(z) ** 2);  // how large a thing appears there

function nearest(point = centre) {
  const far = node => length(slide(node.at, scaled(point, -1)));
  return nodes.reduce((a, b) => far(b) < far(a) ? b : a);
}

function commonAncestor(a, b) {
  while (a !== b) a.depth > b.depth ? a = a.parent : b = b.parent;
  return a;
}

// Drawing

const overlap = (a, b) => Math.abs(a.x - b.x) < (a.w + b.w) / 2 && Math.abs(a.y - b.y) < (a.h + b.h) / 2;

function drawEdges() {
  for (const node of nodes) {
    node.view = seen(node.at);
    if (!node.parent) continue;
    const from = node.parent.view, pixels = radius * length([from[0] - node.view[0], from[1] - node.view[1]]);
    if (pixels < 2) continue;
    const steps = Math.ceil(pixels / 14);
    pen.beginPath();
    for (let step = 0; step <= steps; step++) pen.lineTo(...pixel(along(from, node.view, step / steps)));
    pen.strokeStyle = node.colour ?? GREY;
    pen.lineWidth = 0.6 + 1.6 * Math.max(room(from), room(node.view));
    pen.stroke();
  }
}

const photoSize = z => radius * 0.085 + 6 + radius * 0.1 * room(z);

function photoBox(view) {
  const [x, y] = pixel(view), size = photoSize(view);
  return {x, y, w: size, h: size};
}

// Photos that would overlap form a pile, whose node is their common ancestor. They come in one fixed order, so that
// the same ones stay on top while the map moves. Those that are not placed mix with no others.
function piles() {
  const placed = [], pileOf = new Map();  // the pile that each node's last photo joined
  for (const photo of chosen ? [chosen, ...photos.filter(one => one !== chosen)] : photos) {
    const view = seen(photo.at), box = photoBox(view);
    const takes = other => overlap(box, other) && (other.node === unplaced) === (photo.node === unplaced);
    let pile = pileOf.get(photo.node);
    if (!pile || !takes(pile)) pile = placed.find(takes);
    if (!pile) placed.push(pile = {...box, view, node: photo.node, photos: []});
    pileOf.set(photo.node, pile);
    pile.photos.push(photo);
    pile.node = commonAncestor(pile.node, photo.node);
  }
  return placed;
}

// A label beside a pile or a node, in the first place that is free. If it is `needed`, it may cover a photo.
function labelFor({node, view, photos, isNode}, placed, pictures, needed) {
  const name = isNode || node.parent ? node.name : "Mixed", [x, y] = pixel(view);
  const text = (name.length > 28 ? name.slice(0, 27) + "…" : name) + (isNode ? "" : ` · ${photos.length}`);
  const size = Math.round(11 + Math.min(7, radius / 55) * room(view));
  pen.font = `${node === current ? 700 : 500} ${size}px system-ui, sans-serif`;
  const w = pen.measureText(text).width + 8, h = size + 6, gap = photoSize(view) / 2 + h / 2 + 0.5;
  const left = (view[0] > 0 ? -1 : 1) * (gap + (w - h) / 2), down = view[1] > 0 ? gap : -gap;
  const shifts = [...(isNode ? [[0, 0]] : []), [0, down], [left, 0], [0, -down], [-left, 0]];
  const clear = (one, others) => !others.some(other => overlap(one, other));
  const boxes = shifts.map(([dx, dy]) => ({x: Math.min(Math.max(x + dx, w / 2), width - w / 2), y: y + dy, w, h}))
    .filter(one => one.y > h / 2 && one.y < height - h / 2 && clear(one, placed));
  const box = boxes.find(one => clear(one, pictures)) ?? (needed && boxes[0]);
  return box && {...box, node, text, font: pen.font, photos: isNode ? null : photos};
}

// The names that have room, the nearest first. A node by a pile gets none, which would seem to name the pile,
// unless it is a branch that the current node leads to and no pile names.
function labels(pictures) {
  const isNext = node => [node, node.parent].includes(current) || node === current.parent;
  const piled = new Set(pictures.map(pile => pile.node));
  const isFree = node => !pictures.some(pile => overlap(pile, photoBox(node.view)));
  const isShown = node => isFree(node) || (isNext(node) && node.children.length && node.parent && !piled.has(node));
  const near = nodes.filter(node => (room(node.view) > 0.03 || node.parent === current) && isShown(node));
  const weight = ({node, view, photos}) => 10 * isNext(node) + room(view) * (1 + Math.log1p(photos.length));
  const wanted = [...pictures, ...near.map(node => ({node, view: node.view, photos: node.photos, isNode: true}))];
  const placed = [];
  for (const thing of wanted.sort((a, b) => weight(b) - weight(a)).slice(0, 150)) {
    const needed = isNext(thing.node) && !placed.some(other => other.node === thing.node);
    const label = labelFor(thing, placed, pictures, needed);
    if (label) placed.push(label);
    thing.named = Boolean(label);
  }
  return placed;
}

function drawPile({x, y, w, node, named, photos: [photo, ...beneath]}) {
  photo.image ??= Object.assign(new Image(), {onload: redraw, src: photo.source});
  const {naturalWidth: across, naturalHeight: down} = photo.image, side = Math.min(across, down);
  pen.fillStyle = photo === chosen ? "#000" : node.colour ?? GREY;
  pen.fillRect(x - w / 2, y - w / 2, w, w);
  const edge = photo === chosen ? 4 : 1.5, inner = [x - w / 2 + edge, y - w / 2 + edge, w - 2 * edge, w - 2 * edge];
  if (side) pen.drawImage(photo.image, (across - side) / 2, (down - side) / 2, side, side, ...inner);
  if (named || !beneath.length) return;
  pen.font = "10px system-ui, sans-serif";
  const count = beneath.length + 1, badge = pen.measureText(count).width + 4;
  pen.fillStyle = INK;
  pen.fillRect(x + w / 2 - badge, y + w / 2 - 11, badge, 11);
  pen.fillStyle = "#fff";
  pen.fillText(count, x + w / 2 - badge / 2, y + w / 2 - 5);
}

// A pile's label is dark, and a node's is light.
function drawLabel({x, y, w, h, node, text, font, photos}) {
  pen.beginPath();
  pen.roundRect(x - w / 2, y - h / 2, w, h, 5);
  Object.assign(pen, {font, fillStyle: photos ? INK : "#ffffffe8", strokeStyle: node.colour ?? GREY, lineWidth: 1});
  pen.fill();
  pen.stroke();
  pen.fillStyle = photos ? "#fff" : node.photos.length ? INK : GREY;
  pen.fillText(text, x, y + 1);
}

function draw() {
  frame = 0;
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, {textAlign: "center", textBaseline: "middle", fillStyle: "#f3f6f9", strokeStyle: "#b4bac2"});
  pen.beginPath();
  pen.arc(width / 2, height / 2, radius, 0, 2 * Math.PI);
  pen.lineWidth = 1;
  pen.fill();
  pen.stroke();
  drawEdges();
  const pictures = piles(), names = labels(pictures);
  pictures.forEach(drawPile);
  names.forEach(drawLabel);
  targets = [...names, ...pictures];
}

function redraw() {
  frame ||= requestAnimationFrame(draw);
}

function moveTo(point) {
  centre = within(point, RIM);
  redraw();
}

function land() {
  cancelAnimationFrame(flight);
  flight = 0;
}

function flyTo(point) {
  const from = centre, start = performance.now();
  const duration = matchMedia("(prefers-reduced-motion: reduce)").matches ? 1 : 600;
  land();
  (function step() {
    const share = Math.min(1, (performance.now() - start) / duration);
    moveTo(share < 1 ? along(from, point, share * share * (3 - 2 * share)) : point);
    flight = share < 1 ? requestAnimationFrame(step) : 0;
  })();
}

// The panel. Names enter it only as text.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const lineage = node => node.parent ? [...lineage(node.parent), node] : [node];
const written = node => lineage(node).slice(node.parent ? 1 : 0).map(one => one.name).join(" › ");
const counted = count => `${count.toLocaleString("en")} photo${count === 1 ? "" : "s"}`;
const picture = photo => element("img", {src: photo.source, alt: photo.name, title: photo.name});
const nodeButton = (node, text) => element("button", {onclick: () => open(node)}, text);
const photoButton = (photo, face) => element("button", {onclick: () => open(photo.node, [photo])}, face);

// A notebook's frame has no address from which a link could start.
function linked(photo, face) {
  if (!photo.link || location.protocol === "about:") return face;
  return element("a", {href: photo.link, target: "_blank", rel: "noreferrer"}, face);
}

function listPhotos() {
  const next = shown.slice(byId("photos").childElementCount, listed);
  byId("photos").append(...next.map(photo => photoButton(photo, picture(photo))));
  byId("more").hidden = listed >= shown.length;
}

// Show a node in the panel: with all its photos, with those of a `pile`, or with one photo chosen.
function show(node, pile = null) {
  const isPile = pile?.length > 1;
  current = node;
  chosen = pile?.length === 1 ? pile[0] : null;
  shown = isPile ? pile : node.photos;
  listed = PAGE;
  const path = lineage(node).map(one => nodeButton(one, one.name));
  path.at(-1).setAttribute("aria-current", "location");
  byId("path").replaceChildren(...path);
  byId("below").hidden = !node.children.length;
  byId("children").replaceChildren(...node.children.map(one => nodeButton(one, `${one.name} (${one.photos.length})`)));
  const where = isPile ? " in this pile" : node.children.length ? ", here or below" : "";
  byId("count").textContent = counted(shown.length) + where;
  byId("photos").replaceChildren();
  listPhotos();
  byId("chosen").hidden = !chosen;
  if (!chosen) return;
  const sure = node === unplaced ? [] : [`${Math.floor(100 * chosen.mass)}% sure`];
  const lines = [element("b", {}, written(node)), ...sure, linked(chosen, chosen.name)];
  const caption = element("div", {}, ...lines.map(line => element("div", {}, line)));
  byId("chosen").replaceChildren(linked(chosen, picture(chosen)), caption);
}

function open(node, pile = null) {
  const fromPanel = document.activeElement.matches("button");
  show(node, pile);
  if (fromPanel) byId("path").lastChild.focus();  // the button that had the focus is gone
  if (fromPanel && chosen) byId("chosen").scrollIntoView({block: "nearest"});
  // A mixed pile spreads out around its node, unless that is in the middle already.
  const isCentred = length(seen(node.at)) < 0.1;
  flyTo(chosen || (pile && isCentred) ? pile[0].at : node.at);
}

// The panel follows a move by hand.
function moveByHand(point) {
  land();
  moveTo(point);
  if (nearest() !== current) show(nearest());
}

function matching(things, wanted) {
  const name = thing => thing.name.toLowerCase();
  const stems = [wanted, wanted.replace(/s$/, ""), wanted.replace(/es$/, "")].filter(Boolean);  // "dogs" finds "dog"
  const rank = thing => stems.includes(name(thing)) ? 0 : name(thing).length;
  const found = things.filter(thing => stems.slice(0, 2).some(stem => name(thing).includes(stem)) || !rank(thing));
  return found.sort((a, b) => rank(a) - rank(b)).slice(0, 8);
}

byId("find").oninput = () => {
  const wanted = byId("find").value.trim().toLowerCase();
  let found = matching(nodes.slice(1), wanted).map(node => nodeButton(node, written(node)));
  if (!found.length) found = matching(photos, wanted).map(photo => photoButton(photo, photo.name));
  byId("matches").replaceChildren(...(found.length || !wanted ? found : ["Nothing has that name."]));
};
byId("find").onkeydown = event => {
  if (event.key === "Enter") byId("matches").querySelector("button")?.click();
};
byId("more").onclick = () => {
  listed += 4 * PAGE;
  listPhotos();
};

// Mouse, touch and keys

let grip = null;
const pointer = event => within([(event.offsetX - width / 2) / radius, (height / 2 - event.offsetY) / radius], 0.95);
const targetOf = event => targets.find(box => overlap(box, {x: event.offsetX, y: event.offsetY, w: 4, h: 4}));

canvas.onpointerdown = event => {
  if (!event.isPrimary) return;
  land();
  canvas.setPointerCapture(event.pointerId);
  grip = {held: slide(pointer(event), centre), x: event.offsetX, y: event.offsetY, moved: false};
};
canvas.onpointermove = event => {
  const target = targetOf(event);
  canvas.title = target ? (target.photos?.length === 1 ? `${target.photos[0].name}: ` : "") + written(target.node) : "";
  canvas.style.cursor = target ? "pointer" : "";
  if (!grip || !event.isPrimary) return;
  grip.moved ||= length([event.offsetX - grip.x, event.offsetY - grip.y]) > 6;
  if (grip.moved) moveByHand(centreFor(grip.held, pointer(event)));
};
canvas.onpointerup = event => {
  const target = targetOf(event);
  if (grip && !grip.moved) target ? open(target.node, target.photos) : open(nearest(grip.held));
  grip = null;
};
canvas.onpointercancel = () => { grip = null; };
canvas.onkeydown = event => {
  const step = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1]}[event.key];
  if (step) moveByHand(slide(scaled(step, 0.12), centre));
  else if (event.key === "Enter") open(nearest());
  else if (event.key === "Backspace") open(current.parent ?? current);
  else if (event.key === "Home") open(nodes[0]);
  else return;
  event.preventDefault();
};

new ResizeObserver(() => {
  [width, height] = [canvas.clientWidth, canvas.clientHeight];
  radius = Math.min(width, height) / 2 / 1.045 - 6;  // room for the photos on the rim
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  draw();
}).observe(canvas);

byId("title").textContent = `${counted(photos.length)} in ${categories.toLocaleString("en")} categories`;
open(nodes[0]);
