// The bar at the bottom: the last action with its Undo button, and whether the marks are saved.

// `level` is "", "warning" or "error".
function showMessage(text, level = "") {
  for (const element of document.querySelectorAll(".message")) {
    Object.assign(element, { textContent: text, className: `message ${level}` });
  }
}

function renderStatusBar() {
  for (const button of document.querySelectorAll(".undo-last")) button.hidden = !undoHistory.length;
  if (embeddedData) renderDownloadStatus();
  else renderServerStatus();
}

function renderDownloadStatus() {
  const { entries, isStorageAvailable } = markStore;
  const warning = isStorageAvailable ? "" : ". Browser storage is unavailable, so download them before you leave.";
  getElement("save-status").textContent = entries.size ? formatCount(entries.size, "new mark") + warning : "";
  getElement("download").hidden = getElement("clear").hidden = !entries.size;
  getElement("status-bar").hidden = !entries.size && !document.querySelector(".message").textContent;
  getElement("after-download").hidden = true;
}

function renderServerStatus() {
  const { status, requests, isClosed } = markStore;
  const unsavedCount = [...requests.values()].filter((request) => request.revision === undefined).length;
  let text = requests.size ? "Saving…" : "All marks are saved";
  if (status.error) text = status.error;
  if (isClosed)
    text = `The server has stopped. ${unsavedCount ? "The last marks may not be saved." : "All marks are saved."}`;
  Object.assign(getElement("save-status"), { textContent: text, className: isClosed || status.error ? "error" : "" });
  const names = status.deferredExports.map((name) => `${name}/`).join(", ");
  const exportText = status.isExporting
    ? `Writing ${names}…`
    : `${names} is removed, and will be written again with your marks.`;
  getElement("export-status").textContent = names && !isClosed ? exportText : "";
  getElement("export").hidden = !names || status.isExporting || isClosed;
}

for (const button of document.querySelectorAll(".undo-last")) button.onclick = undoLastMark;
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.setProperty("--status-bar-height", `${target.offsetHeight}px`);
}).observe(getElement("status-bar"));

if (embeddedData) {
  getElement("download").onclick = () => {
    const file = buildDecisionsFile(markStore.entries, table.overview.classes);
    downloadFile(file);
    markStore.recordDownload();
    getElement("decisions-file").textContent = file.name;
    getElement("after-download").hidden = false;
  };
  getElement("clear").onclick = () => {
    if (!confirm("Discard all new marks? This cannot be undone.")) return;
    undoHistory.length = 0;
    showMessage("");
    markStore.clearMarks();
  };
} else {
  getElement("export").onclick = () => markStore.requestExport();
}
