// Makes elements, and brings those on the page into line with newer ones. Every string becomes a text node.

const SVG = "http://www.w3.org/2000/svg";

// An attribute whose value is a function listens: `onclick`. `key` says which of its siblings an element is.
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = tag.startsWith("svg:") ? document.createElementNS(SVG, tag.slice(4)) : document.createElement(tag);
  if (classes.some(Boolean)) element.classList.add(...classes.filter(Boolean));
  const { key, ...others } = attributes ?? {};
  const listeners = {};
  for (const [name, value] of Object.entries(others)) {
    if (typeof value === "function") listeners[name.slice(2)] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.key = key;
  listen(element, listeners);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Listeners are looked up when an event comes, so that an element that stays acts on the newest data.
function listen(element, listeners) {
  element.listeners = listeners;
  for (const type of Object.keys(listeners)) element.addEventListener(type, dispatch);
}

const dispatch = (event) => event.currentTarget.listeners[event.type]?.(event);
const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;

// Gives `parent` the children of `model`. Nodes that are in both stay, and with them the focus, the selection,
// the scrolling, what has been typed, and a click that has begun.
export function update(parent, model) {
  const known = Map.groupBy([...parent.childNodes], identity);
  const wanted = [...model.childNodes].map((fresh) => {
    const old = known.get(identity(fresh))?.shift();
    return old ? adopt(old, fresh) : fresh;
  });
  for (const gone of [...known.values()].flat()) gone.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node takes its focus away, so the others move around the one that has it.
    if (node === next || (node.parentNode === parent && node.contains(document.activeElement))) {
      next = node.nextSibling;
    } else parent.insertBefore(node, next);
  }
}

function adopt(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  listen(old, fresh.listeners);
  // It changes itself, as an amount does that has been clicked.
  if (old.hasAttribute("data-own")) return old;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  update(old, fresh);
  return old;
}
