// The table of scans. Users' text only ever goes into the page as text.
const byId = (id) => document.getElementById(id);
const listing = JSON.parse(byId("listing").textContent);
// Laying out thousands of rows takes seconds, so they are added as the table is scrolled.
const ROWS_AT_ONCE = 100;
const POOR = 0.5, FAIR = 0.7;
const collator = new Intl.Collator(undefined, { numeric: true });
const body = byId("scans").tBodies[0];
const isText = listing.columns.map((_, at) => !listing.lines.some((line) => typeof line.cells[at] === "number"));
const isEmpty = listing.columns.map((_, at) => listing.lines.every((line) => line.cells[at] === ""));
let sorted = listing.lines;
let listed = sorted;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

function figure(value, column) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  return value.toFixed(column.digits ?? (size >= 100 || size === 0 ? 0 : size >= 10 ? 1 : size >= 0.1 ? 2 : 3));
}

function cell(value, column, score = column.is_score ? value : null) {
  const made = element("td", { textContent: figure(value, column) });
  if (typeof value === "string") made.title = value;
  if (typeof score === "number" && score < FAIR) made.classList.add(score < POOR ? "poor" : "fair");
  return made;
}

function heading(column) {
  const title = element("span", { className: "title together" }, column.colour ? swatch(column.colour) : "", column.title);
  return [title, " ", element("small", {}, column.unit)];
}

function rowOf(line) {
  const cells = line.cells.map((value, at) => cell(value, listing.columns[at], line.shades[at]));
  cells.forEach((made, at) => {
    made.classList.toggle("text", isText[at]);
    made.hidden = isEmpty[at];
  });
  const row = element("tr", { tabIndex: 0, className: line.has_failed ? "failed" : "" }, ...cells);
  row.classList.toggle("seen", Boolean(line.wasSeen));
  row.onclick = () => openViewer(line);
  row.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    openViewer(line);
  };
  return row;
}

function addRows() {
  body.append(...listed.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE).map(rowOf));
  byId("more").hidden = body.rows.length === listed.length;
}

// "liver < 900" compares the column whose title starts so. Any other text is looked for, word by word.
function matcher(term) {
  const [, name, sign, limit] = term.match(/^(.+?)\s*([<>])\s*(-?[\d.]+)$/) ?? [];
  const titles = listing.columns.map((column, at) => (isText[at] ? "" : column.title.toLowerCase()));
  const at = titles.includes(name) ? titles.indexOf(name) : titles.findIndex((title) => name && title.startsWith(name));
  if (at >= 0) {
    return ({ cells }) => typeof cells[at] === "number" && (sign === "<" ? cells[at] < +limit : cells[at] > +limit);
  }
  return (line) => {
    line.text ??= [...line.cells.filter((value) => typeof value === "string"), ...line.remarks].join(" ").toLowerCase();
    return term.split(/\s+/).every((word) => line.text.includes(word));
  };
}

function relist() {
  const matchers = byId("filter").value.toLowerCase().split(",").map((term) => matcher(term.trim()));
  listed = sorted.filter((line) => matchers.every((matches) => matches(line)));
  byId("count").textContent = `${listed.length} of ${listing.lines.length}`;
  body.replaceChildren();
  addRows();
}

function sortBy(at, header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  // Cells without a value come last in either direction.
  const lacks = (value) => (isText[at] ? !value : typeof value !== "number");
  sorted = listing.lines.toSorted(({ cells: { [at]: one } }, { cells: { [at]: other } }) => {
    if (lacks(one) || lacks(other)) return lacks(one) - lacks(other);
    return direction * (isText[at] ? collator.compare(one, other) : one - other);
  });
  relist();
}

byId("scans").tHead.insertRow().append(
  ...listing.columns.map((column, at) => {
    const header = element("th", { className: isText[at] ? "text" : "" }, element("button", {}, ...heading(column)));
    header.hidden = isEmpty[at];
    header.onclick = () => sortBy(at, header);
    return header;
  }),
);
byId("filter").oninput = relist;
byId("more").onclick = addRows;
new IntersectionObserver(([seen]) => seen.isIntersecting && addRows()).observe(byId("more"));
relist();
