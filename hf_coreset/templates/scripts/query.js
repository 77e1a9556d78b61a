// Filtering and sorting. A query is an object of strings, which is stored in the URL's fragment.

const FILTER_KEYS = ["search", "class", "flag", "reason", "decision", "score", "min", "max", "region"];
const MAX_FLOAT32 = 3.4e38;
const ROW_BITS_MASK = 2 ** 29 - 1; // A float32 leaves the low 29 bits of a float64 empty.
const DECISION_FILTERS = {
  undecided: (row) => !table.isDecided(row),
  decided: (row) => table.isDecided(row),
  keep: (row) => table.getAction(row) === "keep",
  drop: (row) => table.getAction(row) === "drop",
  relabel: (row) => table.newLabels[row] >= 0,
};
const SORT_KEYS = {
  class: (row) => table.getLabel(row),
  flag: (row) => table.columns.flag[row] || NaN,
  reason: (row) => table.columns.reason[row],
  decision: (row) => (table.isDecided(row) ? table.actions[row] : NaN),
};
// Unlike the views of `overview.views`, these filter all rows, so they reflect pending marks.
const FILTER_VIEWS = [
  { key: "all", title: "All rows", description: "", includesRow: () => true },
  {
    key: "dropped",
    title: "Dropped",
    description: "The rows that are not in the coreset, each with its reason.",
    includesRow: (row) => table.columns.reason[row] !== KEPT_REASON,
  },
  {
    key: "decided",
    title: "Decisions",
    description: "The rows that you marked.",
    includesRow: DECISION_FILTERS.decided,
  },
];

let pathsPromise = null;

function listViews() {
  const filterViews = FILTER_VIEWS.filter((view) => view.key !== "dropped" || table.overview.hasCoreset);
  return [...filterViews, ...table.overview.views];
}

function getView(query) {
  return listViews().find((view) => view.key === query.view) ?? FILTER_VIEWS[0];
}

function findScore(name) {
  return table.overview.scores.find((score) => score.name === name);
}

// Return all paths in lower case as one string, in which each ends with "\0". Splitting it would take much longer.
function loadPaths() {
  pathsPromise ??= source.loadColumn("paths").then((bytes) => `${new TextDecoder().decode(bytes).toLowerCase()}\0`);
  return pathsPromise;
}

// Return the names of the map's x and y scores.
function getMapAxes(query) {
  const names = table.overview.scores.map((score) => score.name);
  const defaults =
    names.includes("variability") && names.includes("confidence") ? ["variability", "confidence"] : names;
  return [findScore(query.x)?.name ?? defaults[0], findScore(query.y)?.name ?? defaults[1]];
}

async function buildRangePredicate(name, min, max) {
  const values = await table.loadColumn(`score:${name}`);
  const low = Math.fround(min || -Infinity);
  const high = Math.fround(max || Infinity);
  return (row) => values[row] >= low && values[row] <= high;
}

async function buildSearchPredicate(search) {
  const paths = await loadPaths();
  const text = search.trim().toLowerCase().replaceAll("\\", "/");
  const isMatch = new Uint8Array(table.overview.rowCount);
  let matchOffset = paths.indexOf(text);
  for (let row = 0, start = 0; matchOffset >= 0 && row < isMatch.length; row++) {
    start = paths.indexOf("\0", start) + 1;
    if (matchOffset >= start) continue;
    isMatch[row] = 1;
    matchOffset = paths.indexOf(text, start);
  }
  const namedRow = Number(text.match(/^(?:row )?(\d+)$/)?.[1]);
  return (row) => row === namedRow || isMatch[row] === 1;
}

// Return a function that tells whether a row passes the filters of `query`.
async function buildPredicate(query) {
  const { overview, columns } = table;
  const tests = [];
  if (query.view && getView(query).includesRow) tests.push(getView(query).includesRow);
  if (query.class) {
    const classIndex = Number(query.class);
    tests.push((row) => table.hasClass(row, classIndex));
  }
  if (query.flag) {
    const code = overview.flags.findIndex((flag) => flag.name === query.flag);
    tests.push((row) => columns.flag[row] === code);
  }
  if (query.reason) {
    const code = overview.reasons.findIndex((reason) => reason.name === query.reason);
    tests.push((row) => columns.reason[row] === code);
  }
  if (Object.hasOwn(DECISION_FILTERS, query.decision)) tests.push(DECISION_FILTERS[query.decision]);
  if (findScore(query.score) && (query.min || query.max))
    tests.push(buildRangePredicate(query.score, query.min, query.max));
  if (query.region && overview.scores.length > 1) {
    const [x, y] = getMapAxes(query);
    const [minX, maxX, minY, maxY] = query.region.split(",");
    tests.push(buildRangePredicate(x, minX, maxX), buildRangePredicate(y, minY, maxY));
  }
  if (query.search) tests.push(buildSearchPredicate(query.search));
  const predicates = await Promise.all(tests);
  return (row) => {
    for (const predicate of predicates) if (!predicate(row)) return false;
    return true;
  };
}

// Return the rows of the view of `query` that pass its filters and that the source can show, in display order.
async function findRows(query) {
  const view = getView(query);
  if (view.isAvailable === false) return new Int32Array();
  const [viewRows, predicate] = await Promise.all([
    view.includesRow ? null : table.loadColumn(`view:${view.key}`),
    buildPredicate(query),
  ]);
  const { listed } = table.columns;
  const matches = new Int32Array(viewRows?.length ?? table.overview.rowCount);
  let matchCount = 0;
  for (let index = 0; index < matches.length; index++) {
    const row = viewRows ? viewRows[index] : index;
    if ((!listed || listed[row]) && predicate(row)) matches[matchCount++] = row;
  }
  const rows = matches.subarray(0, matchCount);
  const isDescending = query.order === "descending";
  const scoreName = getSortScore(query)?.name;
  if (scoreName) {
    const values = await table.loadColumn(`score:${scoreName}`);
    return sortRows(rows, (row) => values[row], isDescending);
  }
  if (Object.hasOwn(SORT_KEYS, query.sort)) return sortRows(rows, SORT_KEYS[query.sort], isDescending);
  return isDescending ? rows.reverse() : rows;
}

function getSortScore(query) {
  return query.sort?.startsWith("score:") ? findScore(query.sort.slice("score:".length)) : undefined;
}

// Sort `rows` in place by `getKey`, with NaN last. Each row is packed into the low bits of its key, because the native
// sort of a typed array is several times as fast as one with a comparator.
function sortRows(rows, getKey, isDescending) {
  const keys = new Float64Array(rows.length);
  const words = new Uint32Array(keys.buffer); // Little-endian: the low word of key `i` is at `2 * i`.
  for (let index = 0; index < rows.length; index++) {
    const key = isDescending ? -getKey(rows[index]) : getKey(rows[index]);
    keys[index] = Number.isNaN(key) ? 2 ** 128 : Math.fround(Math.max(-MAX_FLOAT32, Math.min(key, MAX_FLOAT32)));
    words[2 * index] |= rows[index];
  }
  keys.sort();
  for (let index = 0; index < rows.length; index++) rows[index] = words[2 * index] & ROW_BITS_MASK;
  return rows;
}
