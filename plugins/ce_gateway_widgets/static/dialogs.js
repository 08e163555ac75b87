import { button, copyButton, h } from "./dom.js";

const NO_ANSWER = "There was no answer. Check the result before you try again.";

function open(heading, body, actions, onsubmit = (event) => event.preventDefault()) {
  const form = h("form", { onsubmit }, h("h2", {}, heading), body, h("footer", {}, actions));
  const dialog = h("dialog", { "aria-label": heading, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Runs `act(fields)` once it is agreed to. A refusal is shown in the dialog, which stays open.
export function ask(heading, body, verb, act, tone = "primary") {
  const fault = h("p.bad", { role: "alert" });
  const cancel = button("Cancel", () => dialog.close());
  const agree = h(`button.${tone}`, { type: "submit" }, verb);
  const dialog = open(heading, [body, fault], [cancel, agree], async (event) => {
    event.preventDefault();
    if (dialog.ariaBusy) return;
    setBusy(true);
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      fault.textContent = error.status ? error.message : NO_ANSWER;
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
