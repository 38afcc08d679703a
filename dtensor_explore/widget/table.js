// Draws the one page that Python sends. All text goes in through textContent, never as HTML.

const PATIENCE = 3000; // ms in which an idle kernel must answer

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function textRow(tag, cells) {
  return make("tr", {}, ...cells.map((textContent) => make(tag, {}, make("div", { textContent }))));
}

async function copy(text, button) {
  let done = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // The clipboard API is missing on plain HTTP.
    const area = make("textarea", { value: text });
    button.after(area);
    area.select();
    done = document.execCommand("copy");
    area.remove();
  }
  button.textContent = done ? "Copied" : "Select the code and copy it";
}

const SECTIONS = {
  // Every second piece was between backticks.
  explanation: (text) => [make("pre", { className: "dx-explanation" },
    ...text.split(/`([^`\n]+)`/).map((piece, i) => (i % 2 ? make("code", {}, `\`${piece}\``) : piece)))],
  picture: (png, title) => [make("img", { src: `data:image/png;base64,${png}`, alt: title })],
  steps: ({ columns, rows }) => [
    make("table", { className: "dx-steps" },
      make("thead", {}, textRow("th", columns)),
      make("tbody", {}, ...rows.map((cells) => textRow("td", cells)))),
  ],
  repro: (code) => {
    const button = make("button", { className: "dx-copy", textContent: "Copy" });
    button.onclick = () => copy(code, button);
    return [button, make("pre", { className: "dx-repro", textContent: code })];
  },
};

function render({ model, el }) {
  const head = make("thead");
  const body = make("tbody");
  const status = make("span", { className: "dx-status", role: "status" });
  const details = make("div", { className: "dx-details" });
  const notice = make("p", { className: "dx-notice", role: "alert", hidden: true,
    textContent: "The kernel is gone, so the controls are off. Run the cell again to browse." });
  const waiting = make("span", { className: "dx-waiting", role: "status", hidden: true,
    textContent: "The kernel is busy. The table answers when it is free." });
  let focusRow = null; // the row to focus once the next page has come

  function ask(name, value) {
    if (!notice.hidden) return;
    model.set(name, value);
    model.save_changes();
  }

  function turn(step) {
    const { pages } = model.get("page");
    const number = Math.min(pages - 1, model.get("page_number")); // keys may be ahead of Python
    const wanted = Math.max(0, Math.min(pages - 1, number + step));
    if (wanted !== number) ask("page_number", wanted);
    return wanted !== number;
  }

  const pagers = [
    ["«", "First page", -Infinity], ["‹", "Previous page", -1],
    ["›", "Next page", 1], ["»", "Last page", Infinity],
  ].map(([textContent, title, step]) =>
    make("button", { textContent, title, ariaLabel: title, step, onclick: () => turn(step) }));

  function onKey(event, tr, position) {
    const page = (step, row) => { if (turn(step)) focusRow = row; };
    const actions = {
      ArrowDown: () => (tr.nextSibling ? tr.nextSibling.focus() : page(1, 0)),
      ArrowUp: () => (tr.previousSibling ? tr.previousSibling.focus() : page(-1, -1)),
      ArrowRight: () => page(1, 0), PageDown: () => page(1, 0), End: () => page(Infinity, -1),
      ArrowLeft: () => page(-1, 0), PageUp: () => page(-1, 0), Home: () => page(-Infinity, 0),
      Enter: () => ask("selected", position), " ": () => ask("selected", position),
    };
    if (!actions[event.key] || event.shiftKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]();
  }

  function drawHead(columns) {
    const sort = model.get("sort");
    const focused = head.contains(document.activeElement) && document.activeElement.name;
    head.replaceChildren(make("tr", {}, ...columns.map((name) => {
      const active = sort.column === name;
      const arrow = active ? (sort.descending ? " ▼" : " ▲") : "";
      const onclick = () => ask("sort", { column: name, descending: active && !sort.descending });
      const ariaSort = active ? (sort.descending ? "descending" : "ascending") : "none";
      return make("th", { ariaSort }, make("button", { name, textContent: name + arrow, onclick }));
    })));
    [...head.querySelectorAll("button")].find((button) => button.name === focused)?.focus();
  }

  function drawPage() {
    const page = model.get("page");
    drawHead(page.columns);
    if (focusRow === null && body.contains(document.activeElement)) {
      focusRow = Math.min(document.activeElement.sectionRowIndex, page.rows.length - 1);
    }
    body.replaceChildren(...page.rows.map(({ position, kind, cells }) => {
      const tr = Object.assign(textRow("td", cells), { tabIndex: 0, className: `dx-${kind}` });
      tr.dataset.position = position;
      tr.onclick = () => ask("selected", position);
      tr.onkeydown = (event) => onKey(event, tr, position);
      return tr;
    }));
    status.textContent = page.status;
    for (const button of pagers) {
      button.disabled = page.number === (button.step < 0 ? 0 : page.pages - 1);
    }
    if (focusRow !== null) [...body.children].at(focusRow)?.focus();
    focusRow = null;
    markSelected();
  }

  function markSelected() {
    for (const tr of body.children) {
      tr.ariaSelected = String(Number(tr.dataset.position) === model.get("selected"));
    }
  }

  function drawDetails() {
    const found = model.get("details");
    markSelected();
    if (!notice.hidden && found.position !== model.get("selected")) {
      details.replaceChildren();
      return;
    }
    if (model.get("selected") < 0 || found.position !== model.get("selected")) {
      const idle = "Click a row, or press Enter on it, for its explanation, picture, steps and repro.";
      const textContent = model.get("selected") < 0 ? idle : "Running this row…";
      details.replaceChildren(make("p", { className: "dx-hint", textContent }));
      return;
    }
    details.replaceChildren(...Object.entries(SECTIONS).map(([name, draw]) => {
      const problem = found.problems[name];
      const content = problem
        ? [make("p", { className: "dx-hint", textContent: problem })]
        : draw(found[name], found.title);
      return make("details", { open: true },
        make("summary", { textContent: name }), make("div", { className: "dx-scroll" }, ...content));
    }));
  }

  function drawFaults() {
    const faults = model.get("faults");
    if (!faults.length) return [];
    const items = faults.map(({ position, text, site }) => make("li", {},
      make("button", { textContent: text, onclick: () => ask("selected", position) }),
      make("span", { className: "dx-hint", textContent: ` ${site}` })));
    const textContent = `${faults.length} ${faults.length === 1 ? "fault" : "faults"}`;
    return [make("details", { className: "dx-faults", open: true },
      make("summary", { textContent }), make("ul", {}, ...items))];
  }

  function setAlive(alive) {
    if (notice.hidden === alive) return;
    notice.hidden = alive;
    waiting.hidden = true;
    root.classList.toggle("dx-dead", !alive);
    const widget = el.closest(".dx-widget") ?? el;
    for (const control of widget.querySelectorAll("input, select, button:not(.dx-copy)")) {
      control.disabled = !alive;
    }
    if (alive) drawPage();
    else for (const tr of body.children) tr.removeAttribute("tabindex");
    drawDetails();
  }

  // A widget is told nothing when its kernel is busy or ends, so it has to look. One that comes
  // from a saved notebook has no Python side at all, which shows only in that nobody answers it.
  function watchKernel() {
    const { kernel } = model.widget_manager ?? {};
    firstKernel ??= kernel;
    const busy = firstKernel?.status === "busy";
    if (notice.hidden) waiting.hidden = !busy;
    ended ||= /restarting|dead/.test(firstKernel?.status) || kernel !== firstKernel || !!kernel?.isDisposed;
    if (ended) setAlive(false);
    if (answered || busy) askedAt = Date.now();
    else if (Date.now() - askedAt > PATIENCE) setAlive(false);
  }

  const root = make("div", { className: "dx-browser tex2jax_ignore" },
    make("style", { textContent: `.${model.get("static_class")} { display: none; }` }),
    notice,
    make("p", { className: "dx-caveat", textContent: model.get("caveat"), hidden: !model.get("caveat") }),
    ...drawFaults(),
    make("div", { className: "dx-scroll" }, make("table", { className: "dx-table" }, head, body)),
    make("div", { className: "dx-pager" }, ...pagers, status, waiting),
    details);
  root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys and Enter
  el.append(root);
  model.on("change:page change:sort", drawPage);
  model.on("change:details change:selected", drawDetails);
  drawPage();
  drawDetails();
  let firstKernel, ended, answered, askedAt = Date.now();
  model.on("change:pong", () => {
    answered = true;
    if (!ended) setAlive(true);
  });
  model.set("ping", Math.random());
  model.save_changes();
  watchKernel();
  firstKernel?.statusChanged?.connect(watchKernel);
  const watch = setInterval(watchKernel, 1000);
  return () => {
    clearInterval(watch);
    firstKernel?.statusChanged?.disconnect(watchKernel);
  };
}

export default { render };
