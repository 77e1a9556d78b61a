// The data map: a scatter plot of two scores, on which dragging selects a region.

const MAP_MARGINS = { left: 44, right: 10, top: 10, bottom: 24 }; // In CSS pixels.
const MAX_HIGHLIGHTED_ROWS = 20_000;
const MAX_LEGEND_CLASSES = 20;
const MIN_DRAG_PIXELS = 5;
const FILTERED_OUT_COLOR = "#e3e7ec";
const CLASS_COLORS = [
  "#1f77b4",
  "#ff7f0e",
  "#2ca02c",
  "#d62728",
  "#9467bd",
  "#8c564b",
  "#e377c2",
  "#555f6b",
  "#bcbd22",
  "#17becf",
];
const COMMON_REASONS = ["kept", "low_priority"]; // Points of other reasons are drawn larger, and on top.
const canvas = getElement("map");
let mapAxes = null; // The horizontal and the vertical MapAxis that were last drawn.
let dragStart = null;

// Converts between a score and a coordinate from `start` to `end`. An extreme value is drawn on the edge.
class MapAxis {
  constructor(score, values, start, end) {
    Object.assign(this, { values, start, end, low: score.range[0], high: score.range[1] });
  }

  toPixel(value) {
    return this.start + Math.max(0, Math.min((value - this.low) / (this.high - this.low), 1)) * (this.end - this.start);
  }

  // Return the bounds of the interval between two coordinates. An empty bound is unlimited, and includes the edge.
  toBounds(...pixels) {
    const fractions = pixels.map((pixel) => (pixel - this.start) / (this.end - this.start));
    const formatBound = (fraction) => Number((this.low + fraction * (this.high - this.low)).toPrecision(7));
    const [low, high] = [Math.min(...fractions), Math.max(...fractions)];
    return [low > 0 ? formatBound(low) : "", high < 1 ? formatBound(high) : ""];
  }
}

function getClassColor(classIndex) {
  if (classIndex < 0) return "#8c959f";
  return CLASS_COLORS[classIndex] ?? `hsl(${(classIndex * 137.5) % 360} 65% ${35 + (classIndex % 3) * 12}%)`;
}

function isColoredByClass() {
  return query.color ? query.color === "class" : !table.overview.hasCoreset;
}

async function renderMap() {
  const { scores } = table.overview;
  getElement("map-panel").hidden = scores.length < 2;
  if (scores.length < 2) return;
  const [renderedTable, renderedQuery] = [table, query];
  const axisScores = getMapAxes(query).map(findScore);
  renderMapControls(axisScores);
  const [plotted, predicate, xValues, yValues] = await Promise.all([
    table.loadColumn("plotted"),
    buildPredicate({ ...query, region: "" }),
    ...axisScores.map((score) => table.loadColumn(`score:${score.name}`)),
  ]);
  const { width, height } = canvas.getBoundingClientRect();
  if (table !== renderedTable || query !== renderedQuery || !width) return;
  mapAxes = [
    new MapAxis(axisScores[0], xValues, MAP_MARGINS.left, width - MAP_MARGINS.right),
    new MapAxis(axisScores[1], yValues, height - MAP_MARGINS.bottom, MAP_MARGINS.top),
  ];
  const sample = [];
  for (let row = 0; row < plotted.length; row++) if (plotted[row]) sample.push(row);
  const highlighted = new Set(sample.filter(predicate));
  // The sample of a large run has few of the rows that match a narrow filter.
  if (hasFilters() && !query.region && list.rows.length <= MAX_HIGHLIGHTED_ROWS)
    list.rows.forEach((row) => highlighted.add(row));

  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  drawAxes(context);
  const radius = Math.max(1.1, Math.min(100 / Math.sqrt(sample.length), 3.5));
  if (highlighted.size < sample.length) drawPoints(context, sample, () => FILTERED_OUT_COLOR, radius);
  const getReasonColor = (row) => table.overview.reasons[table.columns.reason[row]].color;
  const getColor = isColoredByClass() ? (row) => getClassColor(table.getLabel(row)) : getReasonColor;
  context.globalAlpha = 0.75;
  const rows = shuffleRows([...highlighted]);
  drawPoints(context, rows, getColor, radius);
  if (!isColoredByClass()) {
    const isRare = (row) => !COMMON_REASONS.includes(table.overview.reasons[table.columns.reason[row]].name);
    drawPoints(context, rows.filter(isRare), getColor, 1.6 * radius);
  }
  const [minX, maxX, minY, maxY] = query.region?.split(",") ?? [];
  const corners = [
    [minX || -Infinity, minY || -Infinity],
    [maxX || Infinity, maxY || Infinity],
  ];
  showSelectionBox(
    query.region && corners.map((corner) => corner.map((value, index) => mapAxes[index].toPixel(value))),
  );
}

// Rows are often sorted by class, so drawing them in order would cover the first classes with the last.
function shuffleRows(rows) {
  return sortRows(rows, (row) => Math.imul(row, 0x9e3779b1) >>> 12, false);
}

function drawAxes(context) {
  const [x, y] = mapAxes;
  Object.assign(context, { font: "11px system-ui", fillStyle: "#566070", strokeStyle: "#dde1e7" });
  context.strokeRect(x.start, y.end, x.end - x.start, y.start - y.end);
  for (const [fraction, textAlign, textBaseline] of [
    [0, "left", "bottom"],
    [0.5, "center", "middle"],
    [1, "right", "top"],
  ]) {
    const [xValue, yValue] = mapAxes.map((axis) => axis.low + fraction * (axis.high - axis.low));
    const formatTick = (value, axis) =>
      formatScore(Math.abs(value) < (axis.high - axis.low) / 200 ? 0 : Number(value.toPrecision(2)));
    Object.assign(context, { textAlign, textBaseline: "top" });
    context.fillText(formatTick(xValue, x), x.toPixel(xValue), y.start + 7);
    Object.assign(context, { textAlign: "right", textBaseline });
    context.fillText(formatTick(yValue, y), x.start - 6, y.toPixel(yValue), x.start - 6);
  }
}

function drawPoints(context, rows, getColor, radius) {
  const [x, y] = mapAxes;
  for (const row of rows) {
    const [left, top] = [x.toPixel(x.values[row]), y.toPixel(y.values[row])]; // The canvas ignores NaN.
    context.fillStyle = getColor(row);
    if (radius < 1.5) {
      context.fillRect(left - radius, top - radius, 2 * radius, 2 * radius); // Much faster, and the same at this size.
    } else {
      context.beginPath();
      context.arc(left, top, radius, 0, 2 * Math.PI);
      context.fill();
    }
  }
}

function renderMapControls(axisScores) {
  const { scores, reasons, classes } = table.overview;
  ["x", "y"].forEach((axis, index) => {
    setOptions(
      getElement(`map-${axis}`),
      scores.map((score) => [score.name, score.name]),
    );
    getElement(`map-${axis}`).value = axisScores[index].name;
  });
  getElement("map-color").value = isColoredByClass() ? "class" : "reason";
  const isStandardMap = axisScores.map((score) => score.name).join() === "variability,confidence";
  getElement("map-guide").hidden = !isStandardMap;
  getElement("map-description").replaceChildren(...axisScores.map(createScoreDescription));

  const createLegendButton = (key, value, color, text) => {
    const button = createButton(createSwatch(color), "", () =>
      filterAllRows({ [key]: query[key] === value ? "" : value }),
    );
    button.append(text);
    button.setAttribute("aria-pressed", query[key] === value);
    return button;
  };
  const counts = reasons.map(() => 0);
  for (const code of table.columns.reason) counts[code]++;
  const buttons = isColoredByClass()
    ? classes
        .slice(0, MAX_LEGEND_CLASSES)
        .map((name, index) => createLegendButton("class", String(index), getClassColor(index), name))
    : reasons
        .map(({ name, color, label }, code) =>
          createLegendButton("reason", name, color, `${label} ${formatNumber(counts[code])}`),
        )
        .filter((_, code) => counts[code] && table.overview.hasCoreset);
  getElement("legend").replaceChildren(...buttons);
}

// The map is not limited to a finding, so a selection on it leaves such a view.
function filterAllRows(changes) {
  return updateQuery({ ...changes, view: getView(query).includesRow ? query.view : "all" });
}

// Show the rectangle between two `corners`, or hide it if there are none.
function showSelectionBox(corners) {
  const box = getElement("map-selection");
  box.hidden = !corners;
  if (!corners) return;
  const [[x0, y0], [x1, y1]] = corners;
  const bounds = { left: Math.min(x0, x1), top: Math.min(y0, y1), width: Math.abs(x1 - x0), height: Math.abs(y1 - y0) };
  for (const [name, pixels] of Object.entries(bounds)) box.style[name] = `${pixels}px`;
}

function getPointerPosition(event) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [Math.max(0, Math.min(event.clientX - left, width)), Math.max(0, Math.min(event.clientY - top, height))];
}

canvas.onpointerdown = (event) => {
  if (!mapAxes || event.button) return;
  canvas.setPointerCapture(event.pointerId);
  dragStart = getPointerPosition(event);
};
canvas.onpointermove = (event) => dragStart && showSelectionBox([dragStart, getPointerPosition(event)]);
canvas.onpointercancel = () => (dragStart = null);
canvas.onpointerup = (event) => {
  if (!dragStart) return;
  const [start, end] = [dragStart, getPointerPosition(event)];
  dragStart = null;
  if (Math.hypot(end[0] - start[0], end[1] - start[1]) < MIN_DRAG_PIXELS) return updateQuery({ region: "" });
  filterAllRows({ region: mapAxes.flatMap((axis, index) => axis.toBounds(start[index], end[index])).join() });
};
for (const key of ["x", "y"])
  getElement(`map-${key}`).oninput = ({ target }) => updateQuery({ [key]: target.value, region: "" });
getElement("map-color").oninput = ({ target }) => updateQuery({ color: target.value, page: query.page });
getElement("map-panel").open = matchMedia("(min-width: 60rem)").matches;
new ResizeObserver(() => list && renderMap()).observe(canvas);
