// The page's state, and the functions that change it.

const STATISTICS_DELAY_MS = 800; // They are slow for a large run, so they wait for a pause in the marking.

let table = null;
let list = null;
let query = {};
let listKey = null; // The part of `query` that `list` was built from.
let latestRevision = 0;
let isReloading = false;
let statisticsTimer = null;

const markStore = embeddedData
  ? new BrowserMarkStore(embeddedData, renderMarks)
  : new ServerMarkStore(source.buildUrl("socket"), {
      onChange: renderMarks,
      onRevision: reloadTable,
      onError: (text) => showMessage(text, "error"),
    });

function renderMarks() {
  if (!table) return;
  table.applyMarks(markStore.listMarks());
  document.querySelectorAll(".card").forEach(updateCard);
  renderViewButtons();
  renderStatusBar();
}

async function loadTable() {
  const loadedTable = await Table.load();
  table = loadedTable;
  markStore.attachTable(table);
  if (table.overview.summary) getElement("summary").innerHTML = table.overview.summary; // Jinja has escaped it.
  renderMarks();
  clearTimeout(statisticsTimer);
  statisticsTimer = setTimeout(async () => {
    loadPaths(); // So that the first search does not wait for them.
    const statistics = await source.loadStatistics();
    if (statistics && table === loadedTable) getElement("statistics").innerHTML = statistics;
  }, STATISTICS_DELAY_MS);
}

// Load the run again until the page has `revision`, and update the cards in place.
async function reloadTable(revision) {
  latestRevision = Math.max(latestRevision, revision);
  if (isReloading || !list) return;
  isReloading = true;
  try {
    while (table.overview.revision < latestRevision) {
      await loadTable();
      renderFilterControls();
      await Promise.all([reloadCardRecords(), renderMap()]);
      if (viewerCard) renderDetails();
    }
  } finally {
    isReloading = false;
  }
}

// Apply `changes` to the query, in which an empty value removes a key, and add it to the browser's history.
function updateQuery(changes, { replaceHistory = false, forceFilter = false } = {}) {
  const entries = Object.entries({ ...query, page: "", ...changes }).filter(([, value]) => value);
  const fragment = `#${new URLSearchParams(entries)}`;
  if (fragment !== location.hash) history[replaceHistory ? "replaceState" : "pushState"](null, "", fragment);
  if (forceFilter) listKey = null;
  return renderQuery();
}

// Render the query of the URL. If another query follows before its data has loaded, only that one is rendered.
async function renderQuery() {
  const renderedQuery = (query = Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
  const results = getElement("results");
  results.ariaBusy = true;
  renderFilterControls();
  const key = JSON.stringify(
    Object.entries(query)
      .filter(([name]) => name !== "page" && name !== "color")
      .sort(),
  );
  if (key !== listKey) {
    const rows = await findRows(query);
    if (query !== renderedQuery) return;
    list = new RowList(getView(query), rows);
    listKey = key;
  }
  const entries = await list.createEntries(list.listEntryIndices(getPageIndex()));
  if (query !== renderedQuery) return;
  renderPage(entries);
  renderListHeading();
  renderViewButtons();
  results.ariaBusy = false;
  renderMap();
}

addEventListener("unhandledrejection", ({ reason }) => showMessage(String(reason.message ?? reason), "error"));
addEventListener("error", ({ message }) => message.includes("ResizeObserver") || showMessage(message, "error"));
addEventListener("popstate", () => table && renderQuery());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload()); // Its marks or socket are outdated.
document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href^='#']")?.getAttribute("href").slice(1);
  if (!target) return;
  event.preventDefault(); // The fragment holds the query.
  getElement(target)?.scrollIntoView();
});

if (embeddedData) insertRunDirectory(embeddedData.runName);
await loadTable();
await renderQuery();
if (!embeddedData) reloadTable(latestRevision);
