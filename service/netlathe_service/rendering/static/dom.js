// DOM helpers.

export const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

// Event delegation: the listener is on the document, so it also covers elements that are added later.
export function delegateEvent(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handler(element, event);
  });
}

export function parseHtml(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

const TIME_FORMATS = {
  date: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }),
  clock: new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }),
};

export function showLocalTimes(root) {
  for (const time of queryAll("time", root)) {
    time.textContent = TIME_FORMATS[time.dataset.style].format(new Date(time.dateTime));
  }
}

const isSameKind = (oldNode, newNode) => oldNode.nodeName === newNode.nodeName && oldNode.id === newNode.id;

// Patches the children of `parent` in place to match those of `template`. Existing elements are reused,
// so they keep their focus, scroll position, selection and input values. The content of a [data-keep]
// element is managed by a script and is not patched.
export function morphChildren(parent, template) {
  const unmatchedNodes = [...parent.childNodes];
  const pairs = [...template.childNodes].map((newNode) => {
    const index = unmatchedNodes.findIndex((oldNode) => isSameKind(oldNode, newNode));
    return [index < 0 ? null : unmatchedNodes.splice(index, 1)[0], newNode];
  });
  unmatchedNodes.forEach((oldNode) => oldNode.remove());
  pairs.forEach(([oldNode, newNode], index) => {
    const node = oldNode ?? newNode;
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
    if (oldNode) patchNode(oldNode, newNode);
  });
}

function patchNode(oldNode, newNode) {
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    if (oldNode.nodeValue !== newNode.nodeValue) oldNode.nodeValue = newNode.nodeValue;
  } else if (!(oldNode.hasAttribute("data-keep") && newNode.hasAttribute("data-keep"))) {
    for (const name of oldNode.getAttributeNames()) {
      if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
    }
    for (const { name, value } of newNode.attributes) {
      if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
    }
    morphChildren(oldNode, newNode);
  }
}

export function preserveFocus(mutate) {
  const focused = document.activeElement;
  mutate();
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}
