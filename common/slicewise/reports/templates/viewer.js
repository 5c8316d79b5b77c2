// The viewer of one scan. reports/slices.py packs what it shows.
const viewer = byId("viewer");
const slider = byId("slider");
const guides = [...document.querySelectorAll(".guide")];
// In screen pixels. An outline has a rim of the opposite brightness, so that it shows on both bone and air.
const LINE = 2, RIM = 0.9;
// A trackpad sends many small steps, and a wheel one of about 100.
const WHEEL_PER_SLICE = 40;
const switchedOff = new Set();
let current = null;
let slices = null;
let wheeled = 0;

function loadScript(path) {
  return new Promise((resolve, reject) => {
    const script = element("script", { src: path });
    script.onload = script.onerror = () => {
      script.remove();
      script.slices ? resolve(script.slices) : reject(new Error(`${path} is missing`));
    };
    document.head.append(script);
  });
}

async function inflated(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint16Array(await new Response(stream).arrayBuffer());
}

async function unpacked(view) {
  const greys = element("img", { src: view.greys });
  await greys.decode();
  const [layers, references] = await Promise.all([view.layers, view.references].map((all) => Promise.all(all.map(inflated))));
  return { ...view, greys, layers, references };
}

function planeOf(view, layer, index) {
  const area = view.size[0] * view.size[1];
  return layer.subarray(index * area, (index + 1) * area);
}

// By value, the edges of its pixels that face another value. They lie `inset` inside, so that neighbours both show.
function edgesOf(plane, [columns, rows], frame, inset) {
  const paths = new Map(), across = frame.width / columns, down = frame.height / rows;
  for (let at = 0; at < plane.length; at++) {
    const value = plane[at];
    if (!value) continue;
    const column = at % columns, row = (at - column) / columns;
    const onLeft = !column || plane[at - 1] !== value, onRight = column === columns - 1 || plane[at + 1] !== value;
    const onTop = plane[at - columns] !== value, onBottom = plane[at + columns] !== value;
    if (!(onLeft || onRight || onTop || onBottom)) continue;
    if (!paths.has(value)) paths.set(value, new Path2D());
    const path = paths.get(value);
    const left = frame.left + column * across + onLeft * inset, right = frame.left + (column + 1) * across - onRight * inset;
    const top = frame.top + row * down + onTop * inset, bottom = frame.top + (row + 1) * down - onBottom * inset;
    const line = (fromX, fromY, toX, toY) => { path.moveTo(fromX, fromY); path.lineTo(toX, toY); };
    if (onLeft) line(left, top, left, bottom);
    if (onRight) line(right, top, right, bottom);
    if (onTop) line(left, top, right, top);
    if (onBottom) line(left, bottom, right, bottom);
  }
  return paths;
}

function outlinesOf(view, index, frame) {
  const colours = new Map(current.structures.map(([name, colour]) => [name, colour]));
  const outlines = [];
  const add = (layers, names, isReference) => layers.forEach((layer, depth) => {
    // Outlines of two layers that run together lie side by side.
    const inset = isReference ? -LINE / 2 : LINE * (0.5 + (depth % 2));
    for (const [value, path] of edgesOf(planeOf(view, layer, index), view.size, frame, inset)) {
      const name = names[value];
      if (colours.has(name) && !switchedOff.has(name)) outlines.push({ path, colour: isReference ? "#ffffff" : colours.get(name) });
    }
  });
  if (byId("outlines").checked && byId("references").checked) add(view.references, slices.referenceNames, true);
  if (byId("outlines").checked) add(view.layers, slices.names, false);
  return outlines;
}

function isDark(colour) {
  const [red, green, blue] = colour.match(/\w\w/g).map((digits) => parseInt(digits, 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue < 70;
}

function frameIn(canvas, view) {
  const width = Math.min(canvas.clientWidth, canvas.clientHeight * view.aspect), height = width / view.aspect;
  return { left: (canvas.clientWidth - width) / 2, top: (canvas.clientHeight - height) / 2, width, height };
}

function paint(canvas, view, index) {
  const { clientWidth: width, clientHeight: height } = canvas, frame = frameIn(canvas, view);
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d"), [columns, rows] = view.greySize;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.drawImage(view.greys, 0, index * rows, columns, rows, frame.left, frame.top, frame.width, frame.height);
  const outlines = outlinesOf(view, index, frame);
  Object.assign(pen, { lineCap: "square", lineWidth: LINE + 2 * RIM });
  for (const { path, colour } of outlines) Object.assign(pen, { strokeStyle: isDark(colour) ? "#ccc" : "black" }).stroke(path);
  for (const { path, colour } of outlines) Object.assign(pen, { strokeStyle: colour, lineWidth: LINE }).stroke(path);
  Object.assign(pen, { font: "bold 14px sans-serif", textAlign: "center", textBaseline: "middle" });
  Object.assign(pen, { fillStyle: "#ffdc50", strokeStyle: "black", lineWidth: 3, lineJoin: "round" });
  const places = [[10, height / 2], [width - 10, height / 2], [width / 2, 12], [width / 2, height - 12]];
  [...view.markers].forEach((letter, at) => { pen.strokeText(letter, ...places[at]); pen.fillText(letter, ...places[at]); });
  if (!view.crossings) return;
  const share = view.crossings[slider.valueAsNumber];
  if (view.isAcross) pen.fillRect(frame.left, frame.top + share * frame.height - 0.5, frame.width, 1);
  else pen.fillRect(frame.left + share * frame.width - 0.5, frame.top, 1, frame.height);
}

function draw() {
  if (!slices || !viewer.open) return;
  byId("slice").textContent = `Slice ${slices.numbers[slider.valueAsNumber]} of ${slices.count}`;
  paint(byId("stack"), slices.stack, slider.valueAsNumber);
  slices.guides.forEach((view, at) => paint(guides[at], view, 0));
}

function goTo(index) {
  slider.value = index;
  draw();
}

// Go to the slice that has most of a structure, as found or as labelled.
function goToStructure(name) {
  if (!slices) return;
  const { stack } = slices, areas = slices.numbers.map(() => 0);
  for (const [layers, names] of [[stack.layers, slices.names], [stack.references, slices.referenceNames]]) {
    const values = new Set(Object.keys(names).filter((value) => names[value] === name).map(Number));
    for (const layer of layers) {
      areas.forEach((_, index) => {
        for (const value of planeOf(stack, layer, index)) if (value && values.has(value)) areas[index]++;
      });
    }
  }
  if (Math.max(...areas)) goTo(areas.indexOf(Math.max(...areas)));
}

function structureRow([name, colour, ...figures]) {
  const box = element("input", { type: "checkbox", checked: !switchedOff.has(name), ariaLabel: `Show ${name}` });
  box.onchange = () => {
    box.checked ? switchedOff.delete(name) : switchedOff.add(name);
    draw();
  };
  const link = element("button", { onclick: () => goToStructure(name) }, swatch(colour), name);
  return element("tr", {}, element("td", {}, box, " ", link), ...figures.map((value, at) => cell(value, listing.details[at])));
}

function remark(text, className = "quiet") {
  byId("remarks").append(element("p", { className }, text));
}

async function openViewer(line) {
  current = line;
  slices = null;
  line.wasSeen = true;
  const place = listed.indexOf(line);
  body.rows[place]?.classList.add("seen");
  byId("title").textContent = line.title;
  byId("place").textContent = place < 0 ? "" : `${place + 1} of ${listed.length}`;
  byId("remarks").replaceChildren();
  for (const text of line.remarks) remark(text, line.has_failed ? "failed" : "quiet");
  byId("structures").tBodies[0].replaceChildren(...line.structures.map(structureRow));
  byId("structures").hidden = !line.structures.length;
  // The last scan's slices must never stand under this one's title.
  byId("pictures").hidden = true;
  if (!viewer.open) viewer.showModal();
  if (!line.slices) return line.structures.length && remark(listing.no_slices, "notice");
  try {
    const packed = typeof line.slices === "string" ? await loadScript(line.slices) : line.slices;
    const [stack, ...views] = await Promise.all([packed.stack, ...packed.guides].map(unpacked));
    if (current !== line) return;
    slices = { ...packed, stack, guides: views };
  } catch (error) {
    return current === line && remark(`The slices cannot be shown: ${error.message}. Open this page in the folder where it was written.`, "notice");
  }
  byId("pictures").hidden = false;
  guides.forEach((canvas) => { canvas.hidden = !slices.guides.length; });
  byId("references").parentElement.hidden = !slices.stack.references.length;
  slider.max = slices.numbers.length - 1;
  goTo(slices.first);
}

function step(by) {
  const line = listed[listed.indexOf(current) + by];
  if (line) openViewer(line);
}

const KEYS = {
  ArrowUp: () => goTo(slider.valueAsNumber + 1),
  ArrowDown: () => goTo(slider.valueAsNumber - 1),
  PageUp: () => goTo(slider.valueAsNumber + 10),
  PageDown: () => goTo(slider.valueAsNumber - 10),
  ArrowLeft: () => step(-1),
  ArrowRight: () => step(1),
  o: () => byId("outlines").click(),
  O: () => byId("outlines").click(),
};
document.onkeydown = (event) => {
  if (!viewer.open || !Object.hasOwn(KEYS, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
byId("pictures").addEventListener("wheel", (event) => {
  event.preventDefault();
  wheeled += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_PER_SLICE : event.deltaY;
  if (Math.abs(wheeled) < WHEEL_PER_SLICE) return;
  goTo(slider.valueAsNumber - Math.sign(wheeled));
  wheeled = 0;
}, { passive: false });
guides.forEach((canvas, at) => {
  canvas.onclick = ({ offsetX, offsetY }) => {
    const view = slices.guides[at], frame = frameIn(canvas, view);
    const share = view.isAcross ? (offsetY - frame.top) / frame.height : (offsetX - frame.left) / frame.width;
    const distances = view.crossings.map((crossing) => Math.abs(crossing - share));
    goTo(distances.indexOf(Math.min(...distances)));
  };
});
for (const button of document.querySelectorAll("[data-line]")) button.onclick = () => openViewer(listing.lines[button.dataset.line]);
byId("structures").tHead.insertRow().append(
  element("th", {}, "Structure"),
  ...listing.details.map((column) => element("th", {}, ...heading(column))),
);
slider.oninput = byId("outlines").onchange = byId("references").onchange = window.onresize = draw;
byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => viewer.close();
