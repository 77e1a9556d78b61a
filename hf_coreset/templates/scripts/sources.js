// The two data sources, which have the same methods. `reporting/page_data.py` describes the columns and records.

// By the part of a column's name before any colon. Other columns are Int32Array.
const COLUMN_TYPES = {
  action: Uint8Array,
  flag: Uint8Array,
  reason: Uint8Array,
  plotted: Uint8Array,
  listed: Uint8Array,
  paths: Uint8Array,
  score: Float32Array,
};

const PARSER_POLL_MS = 20;

async function decodeColumn(name, response) {
  const ArrayType = COLUMN_TYPES[name.split(":")[0]] ?? Int32Array;
  return new ArrayType(await response.arrayBuffer());
}

// The data in `report.html`. In a large run, only the rows in the column `listed` have a record and an image.
class EmbeddedSource {
  isPartial = true;

  constructor(data) {
    this.data = data;
  }

  async loadOverview() {
    return this.data.overview;
  }

  loadColumn(name) {
    const bytes = Uint8Array.fromBase64(this.data.columns[name]);
    return decodeColumn(name, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))));
  }

  async loadRecords(rows) {
    return rows.map((row) => this.data.records[row]);
  }

  async loadSimilarRows(row) {
    return this.data.similarRows[row] ?? [];
  }

  // The images are most of the file, so they follow the script, which starts while they are still being parsed.
  async loadImages(split, rows) {
    const getUrl = (row) => getElement(`image-${split}-${row}`)?.value;
    while (document.readyState === "loading" && !rows.every(getUrl)) {
      await new Promise((resolve) => setTimeout(resolve, PARSER_POLL_MS));
    }
    return Object.fromEntries(rows.map((row) => [row, getUrl(row)]));
  }

  async loadStatistics() {
    return null; // They are already in the page.
  }
}

// The data that `hf-coreset review` serves.
class HttpSource {
  isPartial = false;

  buildUrl(route, parameters = {}) {
    const token = new URLSearchParams(location.search).get("token");
    return new URL(`/api/${route}?${new URLSearchParams({ ...parameters, token })}`, location.href);
  }

  async fetchRoute(route, parameters) {
    const response = await fetch(this.buildUrl(route, parameters));
    if (!response.ok) throw new Error(await response.text());
    return response;
  }

  async fetchJson(route, parameters) {
    return (await this.fetchRoute(route, parameters)).json();
  }

  loadOverview() {
    return this.fetchJson("overview");
  }

  async loadColumn(name) {
    return decodeColumn(name, await this.fetchRoute("column", { name }));
  }

  async loadRecords(rows) {
    return rows.length ? this.fetchJson("records", { rows }) : [];
  }

  async loadSimilarRows(row) {
    return (await this.fetchJson("similar", { rows: row }))[row] ?? [];
  }

  loadImages(split, rows, size) {
    return this.fetchJson("images", { split, rows, size });
  }

  loadStatistics() {
    return this.fetchJson("statistics");
  }
}

const embeddedData = getElement("data") && JSON.parse(getElement("data").textContent);
const source = embeddedData ? new EmbeddedSource(embeddedData) : new HttpSource();
