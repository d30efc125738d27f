// Keeps the page up to date. It fetches the page again, and changes only the nodes that differ, so
// that the focus, the scroll position, typed text, open details and the selection all stay.

const POLL_MS = 2000;
const PENDING_POLL_MS = 400; // while the hub is drawing something for this page
const TIMEOUT_MS = 8000;

const [main, live, gone] = ["main", "live", "gone"].map((id) => document.getElementById(id));
let answeredAt = new Date();

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const keyOf = (node) => `${node.nodeName} ${node.id ?? ""}`;

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  // Selected text changes only once the selection has gone. A paragraph waits as a whole, so that
  // an old command never stands in a new sentence.
  if (["P", "#text"].includes(node.nodeName) && isSelected(node)) {
    node.classList?.add("outdated");
    return;
  }
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  updateChildren(node, wanted);
}

function updateChildren(parent, wanted) {
  const spare = new Map();
  for (const child of parent.childNodes) {
    if (!spare.has(keyOf(child))) spare.set(keyOf(child), []);
    spare.get(keyOf(child)).push(child);
  }
  const pairs = [...wanted.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const unwanted of [...spare.values()].flat()) unwanted.remove();
  let place = parent.firstChild;
  for (const [old, child] of pairs) {
    // Moving a node would take the focus or the selection from it, so the others move around it.
    if (old && (old === place || isSelected(old) || old.contains(document.activeElement))) {
      place = old.nextSibling;
    } else {
      parent.insertBefore(old ?? child, place);
    }
    if (old) update(old, child);
  }
}

async function refresh() {
  const answer = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const wanted = page.getElementById("main");
  if (!wanted) throw new Error("Something other than the hub has answered, such as a proxy.");
  const focused = document.activeElement;
  update(main, wanted);
  // A job that has ended moves to another table, and the focus follows it.
  if (!focused.isConnected) {
    (document.getElementById(focused.id) ?? main).focus({ preventScroll: true });
  }
  document.title = page.title;
  answeredAt = new Date();
}

function showConnection(isGone) {
  if (document.body.classList.contains("is-gone") === isGone) return;
  document.body.classList.toggle("is-gone", isGone);
  live.textContent = isGone ? "No connection" : "Live";
  gone.textContent = isGone
    ? `The hub has not answered since ${answeredAt.toLocaleString()}, so this page may be out ` +
      "of date. It keeps trying. Check that the hub is running, and your connection to it."
    : "";
}

live.hidden = false;
for (;;) {
  const pause = main.querySelector("[data-pending]") ? PENDING_POLL_MS : POLL_MS;
  await new Promise((resolve) => setTimeout(resolve, pause));
  if (!document.hidden) showConnection(await refresh().then(() => false, () => true));
}
