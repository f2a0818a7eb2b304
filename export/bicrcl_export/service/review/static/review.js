// The keys, the zoom and the bar's status. Every decision is a plain form that the server answers.
"use strict";

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let onArrow = null;
let leaving = false;

// While the next page is on its way, a second key or a reload must not take its place.
function leave() {
  leaving = true;
  setTimeout(() => (leaving = false), 10000); // the user may have stopped it
}
document.addEventListener("submit", (event) => {
  if (event.target.method === "post") leaving ? event.preventDefault() : leave();
});
window.addEventListener("beforeunload", leave);
window.addEventListener("pageshow", () => (leaving = false));

function keys() {
  const enabled = one("#shortcuts");
  enabled.checked = localStorage.shortcuts !== "off";
  enabled.onchange = () => (localStorage.shortcuts = enabled.checked ? "on" : "off");
  one("[data-opens]").onclick = () => one("#keys").showModal();
  for (const hint of all("button kbd, a kbd, label kbd")) hint.ariaHidden = "true";

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || one("#keys").open) return;
    if (event.repeat && key === "Enter") return event.preventDefault();
    if (target.matches("input:not([type=checkbox]), select")) {
      if (key === "Escape") (one("#grid input") ?? one("#main")).focus();
      return;
    }
    if (key in ARROWS && onArrow?.(...ARROWS[key], target)) return event.preventDefault();
    if (!enabled.checked || event.repeat) return;
    if (key === "Enter" && target.matches("a, button, summary")) return;
    const control = all("[data-key]").find((c) => c.dataset.key.split(" ").includes(key.toLowerCase()));
    if (!control) return;
    event.preventDefault();
    if (control.matches("input")) control.focus(), control.select();
    else control.click();
  });
}

function viewer(stage) {
  const picture = one("#picture"), caption = one("#caption"), whole = picture.src;
  const pointers = new Map();
  let scale = 1, x = 0, y = 0;

  function place() {
    const within = (value, side) => Math.max(-side * (scale - 1) / 2, Math.min(side * (scale - 1) / 2, value));
    [x, y] = [within(x, stage.clientWidth), within(y, stage.clientHeight)];
    picture.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    stage.classList.toggle("zoomed", scale > 1);
    one("#zoom").textContent = scale > 1 ? `${scale.toFixed(1)}×` : "Fit";
  }

  // The point under the pointer stays where it is.
  function zoom(factor, at) {
    const box = stage.getBoundingClientRect();
    const [dx, dy] = at ? [at.clientX - box.x - box.width / 2, at.clientY - box.y - box.height / 2] : [0, 0];
    const ratio = Math.max(1, Math.min(32, scale * factor)) / scale;
    [scale, x, y] = [scale * ratio, dx + (x - dx) * ratio, dy + (y - dy) * ratio];
    place();
  }

  for (const button of all("[data-zoom]")) button.onclick = () => zoom(Number(button.dataset.zoom));
  stage.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 400), event);
  });
  stage.ondblclick = (event) => zoom(scale > 1 ? 0 : 3, event);
  stage.onpointerdown = (event) => {
    stage.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  stage.onpointerup = stage.onpointercancel = (event) => pointers.delete(event.pointerId);
  stage.onpointermove = (event) => {
    const last = pointers.get(event.pointerId);
    if (!last) return;
    const other = [...pointers.values()].find((pointer) => pointer !== last);
    const gap = (from) => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
    pointers.set(event.pointerId, event);
    if (other) return zoom(gap(event) / gap(last), other);
    [x, y] = [x + event.clientX - last.clientX, y + event.clientY - last.clientY];
    place();
  };
  onArrow = (dx, dy) => {
    [x, y] = [x - 80 * dx, y - 80 * dy];
    place();
    return scale > 1;
  };

  for (const button of all("[data-shows]")) {
    button.onclick = () => {
      const on = button.ariaPressed === "false";
      for (const other of all("[data-shows]")) other.ariaPressed = String(on && other === button);
      caption.textContent = on ? "Working…" : "";
      picture.onload = () => {
        caption.textContent = on ? button.dataset.caption : "";
        picture.classList.toggle("pixels", on && button.dataset.key === "m");
      };
      picture.src = on ? button.dataset.shows : whole;
    };
  }
  picture.onerror = () => (caption.textContent = "The picture cannot be shown. Its file may have been removed.");
  if (picture.complete && !picture.naturalWidth) picture.onerror();
}

function grid(list) {
  const boxes = all("#grid input");
  const count = () => (one("#selected").textContent = `${boxes.filter((box) => box.checked).length} selected`);
  list.onchange = count;
  one("#all").onclick = () => {
    const select = boxes.some((box) => !box.checked);
    for (const box of boxes) box.checked = select;
    count();
  };
  onArrow = (dx, dy, target) => {
    const columns = getComputedStyle(list).gridTemplateColumns.split(" ").length;
    (boxes.includes(target) ? boxes[boxes.indexOf(target) + dx + dy * columns] : boxes[0])?.focus();
    return true;
  };
  count();
}

async function watch() {
  const status = one("#status"), shown = { ...status.firstElementChild.dataset };
  const reloadOn = one("[data-reload-on]")?.dataset.reloadOn.split(" ") ?? [];
  for (let last = status.textContent.trim(); ; ) {
    const soon = one("[data-reload-soon]"), teaching = status.querySelector(".working");
    await new Promise((resolve) => setTimeout(resolve, soon ? 250 : teaching ? 500 : 2000));
    if (leaving || document.hidden) continue;
    if (soon) return location.reload();
    const response = await fetch(document.body.dataset.status).catch(() => null);
    one("#offline").hidden = leaving || Boolean(response?.ok);
    if (!response?.ok) continue;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").body;
    const now = fresh.firstElementChild.dataset;
    if (!leaving && reloadOn.some((key) => now[key] !== shown[key])) return location.reload();
    for (const badge of all("[data-count]")) {
      badge.textContent = Number(now[badge.dataset.count]).toLocaleString("en");
      badge.hidden = badge.textContent === "0";
    }
    // A screen reader speaks whatever replaces this, so only news does.
    if (last !== (last = fresh.textContent.trim())) status.replaceChildren(...fresh.childNodes);
  }
}

keys();
if (one("#stage")) viewer(one("#stage"));
if (one("#grid")) grid(one("#grid"));
watch();
