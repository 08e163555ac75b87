import { button, copyButton, field, h, sentence } from "./dom.js";

const NO_ANSWER = "There was no answer. Check the result before you try again.";

function open(heading, body, actions, onsubmit = (event) => event.preventDefault()) {
  const form = h("form", { onsubmit }, h("h2", {}, heading), body, h("footer", {}, actions));
  const dialog = h("dialog", { "aria-label": heading, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Says how an action went, for a few seconds, whichever screen is open by then.
export function report(text) {
  document.querySelector(".report")?.remove();
  const node = document.body.appendChild(h("p.report", { role: "status" }, text));
  setTimeout(() => node.remove(), 8000);
}

// Runs `act(fields)` once it is agreed to, and reports any text that it returns. A refusal is shown in the dialog.
export function ask(heading, body, verb, act, tone = "primary") {
  const fault = h("p.bad", { role: "alert" });
  const cancel = button("Cancel", () => dialog.close());
  const agree = h(`button.${tone}`, { type: "submit" }, verb);
  const dialog = open(heading, [body, fault], [cancel, agree], async (event) => {
    event.preventDefault();
    if (dialog.ariaBusy) return;
    setBusy(true);
    try {
      const result = await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      if (typeof result === "string") report(result);
    } catch (error) {
      fault.textContent = error.status ? sentence(error.message, dialog) : NO_ANSWER;
      if (!dialog.open) tell(heading, fault);
    }
    setBusy(false);
    dispatchEvent(new Event("changed"));
  });
  // What has been sent cannot be cancelled, so it must not seem to be.
  function setBusy(isBusy) {
    dialog.ariaBusy = agree.ariaDisabled = isBusy ? "true" : null;
    cancel.disabled = isBusy;
  }
  dialog.addEventListener("cancel", (event) => dialog.ariaBusy && event.preventDefault());
  // Its subject is on the screen that it was opened from.
  addEventListener("hashchange", () => dialog.ariaBusy || dialog.close(), { once: true });
}

export const confirm = (heading, text, verb, act) => ask(heading, h("p", {}, text), verb, act, "danger");

// A form for `values`. `save` gets only the edited ones, so that a change made elsewhere to another one stays.
export function edit(heading, labels, values, save) {
  const text = (name) => (Array.isArray(values[name]) ? values[name].join(", ") : String(values[name]));
  function typed(name, given) {
    if (Array.isArray(values[name])) return given.match(/[^,\s][^,]*/g) ?? [];
    // What is no plain whole number, such as 1.000, is sent as text and refused.
    return typeof values[name] === "number" && /^\s*(-?\d+)?\s*$/.test(given) ? Number(given) : given;
  }
  const body = Object.entries(labels).map(([name, label]) => field(label, name, text(name)));
  ask(heading, body, "Save", async (given) => {
    const edited = Object.entries(given).filter(([name, typed]) => typed !== text(name));
    if (edited.length) await save(Object.fromEntries(edited.map(([name, given]) => [name, typed(name, given)])));
    return edited.length ? `Saved: ${edited.map(([name]) => labels[name]).join(", ")}.` : "Nothing was changed.";
  });
}

export function tell(heading, body, ...actions) {
  const dialog = open(heading, body, [actions, button("Done", () => dialog.close())]);
}

// A key that is shown only once. With `then`, that runs only after the reader says that it has been saved.
export function showKey(heading, key, advice, verb = "Done", then = null) {
  const box = h(
    "textarea.secret",
    { readonly: true, "aria-label": "API key", onfocus: (event) => event.target.select() },
    key,
  );
  const saved = h("label.check", {}, h("input", { type: "checkbox", required: true }), "I have saved this key");
  const tools = h(
    "p.actions",
    {},
    copyButton("Copy", key),
    button("Download", () => save(`${key}\n`, "api-key.txt")),
  );
  const body = [h("p", {}, advice), box, tools, saved];
  if (then) return ask(heading, body, verb, then);
  const dialog = open(heading, body, h("button.primary", { type: "submit" }, verb), (event) => {
    event.preventDefault();
    dialog.close();
  });
  dialog.setAttribute("closedby", "none");
}

export function save(content, name) {
  const href = URL.createObjectURL(new Blob([content]));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
