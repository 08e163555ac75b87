import { button, h } from "./dom.js";

function open(heading, body, actions, onsubmit) {
  const form = h("form", { onsubmit }, h("h2", {}, heading), body, h("footer", {}, actions));
  const dialog = h("dialog", { "aria-label": heading, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Runs `act(fields)` once the operator agrees. A refusal is shown in the dialog, which stays open.
export function ask(heading, body, verb, act, tone = "primary") {
  const fault = h("p.bad", { role: "alert" });
  const agree = h(`button.${tone}`, { type: "submit" }, verb);
  const dialog = open(heading, [body, fault], [button("Cancel", () => dialog.close()), agree], async (event) => {
    event.preventDefault();
    agree.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      dispatchEvent(new Event("changed"));
    } catch (error) {
      fault.textContent = error.status
        ? error.message
        : "The gateway did not answer. Check the result before you try again.";
      agree.disabled = false;
    }
  });
}

export const confirm = (heading, text, verb, act) => ask(heading, h("p", {}, text), verb, act, "danger");

export function tell(heading, body, ...actions) {
  const dialog = open(heading, body, [actions, button("Done", () => dialog.close())]);
}
