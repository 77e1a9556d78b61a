// The marks of `hf-coreset review`. Each is sent at once, and is shown as pending until the page has loaded a revision
// of the run that includes it.
class ServerMarkStore {
  requests = new Map(); // By id: {marks}, and also {revision} once they are saved.
  nextId = 0;
  status = { deferredExports: [] }; // As `reporting/server/writer.py` publishes it.
  isClosed = false;

  constructor(url, { onChange, onRevision, onError }) {
    Object.assign(this, { onChange, onRevision, onError });
    url.protocol = "ws:";
    this.socket = new WebSocket(url);
    this.opened = new Promise((resolve) => (this.socket.onopen = resolve));
    this.socket.onmessage = (event) => this.handleMessage(JSON.parse(event.data));
    this.socket.onclose = () => {
      this.isClosed = true;
      onChange();
    };
  }

  listMarks() {
    return [...this.requests.values()].flatMap((request) => request.marks);
  }

  attachTable(table) {
    this.revision = table.overview.revision;
    this.removeLoadedRequests();
  }

  removeLoadedRequests() {
    for (const [id, request] of this.requests) if (request.revision <= this.revision) this.requests.delete(id);
  }

  submitMarks(marks) {
    this.sendRequest({ marks: marks.map(({ row, action, label }) => ({ row, action, label })) });
  }

  requestExport() {
    this.sendRequest({ marks: [], export: true });
  }

  sendRequest(request) {
    if (this.isClosed) return this.onError("This mark was not saved, because the server has stopped.");
    const message = JSON.stringify({ id: this.nextId, ...request });
    this.requests.set(this.nextId++, request);
    this.opened.then(() => this.socket.send(message));
    this.onChange();
  }

  handleMessage({ id, error, revision, status }) {
    const request = this.requests.get(id);
    if (status) this.status = status;
    else if (error) this.requests.delete(id);
    else request.revision = revision;
    this.removeLoadedRequests();
    if (error) this.onError(`${request?.export ? "Not written" : "Not saved"}. ${error}`);
    else this.onRevision(revision ?? status.revision);
    this.onChange();
  }
}
