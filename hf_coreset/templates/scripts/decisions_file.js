// The decisions file that `report.html` downloads.

// Quote `value` for CSV, and prefix an apostrophe if a spreadsheet would evaluate it as a formula.
function formatCsvCell(value) {
  const text = String(value);
  const isFormula = /^(\s*[=+\-@]|[\t\r])/.test(text);
  const escaped = isFormula ? `'${text}` : text;
  return /[",;\t\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

// Return the {name, text} of the file for the `entries` of a BrowserMarkStore. The name contains a content hash: a
// browser would save a second `decisions.csv` under another name, and the displayed command would apply the first.
function buildDecisionsFile(entries, classNames) {
  const lines = [["row", "file", "action", "label"]];
  for (const [row, { file, action, label, needsUndo }] of [...entries].sort(([left], [right]) => left - right)) {
    if (needsUndo) lines.push([row, file, "undo", ""]);
    if (label >= 0) lines.push([row, file, "relabel", classNames[label]]);
    if (action) lines.push([row, file, action, ""]);
  }
  const text = lines.map((cells) => cells.map(formatCsvCell).join(",") + "\r\n").join("");
  let hash = 0;
  for (const character of text) hash = (Math.imul(hash, 31) + character.codePointAt(0)) >>> 0;
  const byteOrderMark = /^[\0-\x7f]*$/.test(text) ? "" : "\ufeff"; // Excel needs it to detect UTF-8.
  return { name: `decisions-${hash.toString(36)}.csv`, text: byteOrderMark + text };
}

function downloadFile({ name, text }) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = name;
  link.click();
}

// The file has no local path. While it lies in its run directory, its own location replaces RUN in the commands.
function insertRunDirectory(runName) {
  if (location.protocol !== "file:" || location.host) return;
  let parts;
  try {
    parts = decodeURIComponent(location.pathname).split("/").slice(0, -1);
  } catch {
    return; // The path is not UTF-8.
  }
  if (parts.at(-1) !== runName) return;
  const isWindows = /^[A-Za-z]:$/.test(parts[1]);
  const path = parts.slice(isWindows ? 1 : 0).join("/");
  const quoted = isWindows ? `"${path}"` : `'${path.replaceAll("'", `'"'"'`)}'`;
  const argument = /^[\w@%+=:,./-]+$/.test(path) ? path : quoted;
  for (const node of [...document.querySelectorAll("pre")].flatMap((block) => [...block.childNodes])) {
    if (node instanceof Text)
      node.data = node.data.replace(/^(hf-coreset \w+) RUN\b/gm, (_, start) => `${start} ${argument}`);
  }
}
