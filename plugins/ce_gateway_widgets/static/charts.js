import { h } from "./dom.js";

// Stacked bars. Each bar is {label, hint, parts: [[tone, value]]}.
export function bars(name, list, show) {
  const most = Math.max(...list.map((bar) => bar.parts.reduce((total, [, value]) => total + value, 0)));
  const columns = list.map((bar, place) => {
    let y = 100;
    const parts = bar.parts.map(([tone, value]) => {
      const height = value && Math.max((value / most) * 100, 1);
      y -= height;
      return h(`svg:rect.${tone}`, { x: place + 0.12, y, width: 0.76, height });
    });
    return h("svg:g", { key: bar.label }, h("svg:title", {}, `${bar.label}: ${bar.hint}`), parts);
  });
  const picture = { viewBox: `0 0 ${list.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": name };
  const axis = (kind, ...ends) =>
    h(
      `div.axis.${kind}`,
      {},
      ends.map((text) => h("span", {}, text)),
    );
  return h(
    "div.chart",
    {},
    axis("up", show(most), show(0)),
    h("svg:svg", picture, columns),
    h("span"),
    axis("", list[0].label, list.at(-1).label),
  );
}
