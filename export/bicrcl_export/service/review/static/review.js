// The keys, the zoom and the bar's status. Every decision is a plain form that the server answers.
"use strict";

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PAUSE = 400; // ms from a picture's arrival to a decision
const WAITS = { digit: 400, letter: 650, initial: 1500 }; // ms that a key waits for a name to go on
const load = (key, otherwise) => JSON.parse(sessionStorage.getItem(key)) ?? otherwise;
let onArrow = null;
let leaving = false;

// An address that was copied from another tab must not share that tab's Undo.
function ownTab() {
  const address = new URL(location), given = document.body.dataset.tab;
  const copied = address.searchParams.has("tab") && !performance.getEntriesByType("navigation")[0].redirectCount;
  sessionStorage.tab ??= copied ? Math.ceil(Math.random() * 2 ** 48) : given;
  if (sessionStorage.tab === given) return true;
  address.searchParams.set("tab", sessionStorage.tab);
  location.replace(address);
}

// It resolves once the picture has been on screen for a moment, and never if it cannot be shown.
function seen(picture) {
  return new Promise((resolve) => {
    const shown = () => requestAnimationFrame(() => setTimeout(resolve, PAUSE));
    if (picture.complete && picture.naturalWidth) shown();
    else picture.addEventListener("load", shown, { once: true });
  });
}

function hint(text) {
  if (one("#hint")) Object.assign(one("#hint"), { textContent: text, hidden: !text });
}

function allowDecisions(allowed = true) {
  for (const button of all("[data-waits]")) button.disabled = !allowed;
}

// While the next page is on its way, a second key or a reload must not take its place.
function leave() {
  leaving = true;
  setTimeout(() => (leaving = false), 10000); // the user may have stopped it
}
document.addEventListener("submit", (event) => {
  if (event.target.method === "post") leaving || !one("#offline").hidden ? event.preventDefault() : leave();
});
window.addEventListener("beforeunload", leave);
window.addEventListener("pageshow", (event) => event.persisted && location.reload());

function keys() {
  const enabled = one("#shortcuts");
  enabled.checked = localStorage.shortcuts !== "off";
  enabled.onchange = () => (localStorage.shortcuts = enabled.checked ? "on" : "off");
  one("[data-opens]").onclick = () => one("#keys").showModal();
  for (const hint of all("button kbd, a kbd, label kbd")) hint.ariaHidden = "true";

  one("[data-goes-back]")?.addEventListener("click", () => history.back());

  // A letter or digit acts only if no other follows it at once. Otherwise it begins a name.
  const typed = one("#typed"), placeholder = typed?.placeholder;
  const names = all("#classes option").flatMap((option) => [option.value, option.text]);
  const begins = (start) => names.some((name) => name.toLowerCase().startsWith(start.toLowerCase()));
  let pending = null;
  function settle(act) {
    const { control, timer, wasReady } = pending;
    clearTimeout(timer);
    control.classList.remove("pressed");
    pending = null;
    typed.placeholder = placeholder;
    if (act && wasReady) control === typed ? (typed.focus(), typed.select()) : control.click();
  }

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || one("dialog[open]")) return;
    if (event.repeat && key === "Enter") return event.preventDefault();
    if (target.matches("input:not([type=checkbox]), select")) {
      if (key === "Escape" && target === typed && one("#stage")) typed.value = "";
      if (key === "Escape") (one("#grid input:enabled") ?? one("#main")).focus();
      return;
    }
    const spells = /^[\p{L}\p{N}]$/u.test(key);
    if (pending && ["Escape", "Backspace", "Delete"].includes(key)) return settle(false);
    if (pending && !event.repeat && key !== "Shift") {
      const first = pending.key, isName = (key.length === 1 && key !== " ") || (key === "Enter" && !/\d/.test(first));
      // N is also the box's own key. It was that, if a pause or a capital follows and no class begins so.
      const apart = key !== key.toLowerCase() || event.timeStamp - pending.time > WAITS.letter;
      const opensBox = first === "n" && apart && !begins(first + key);
      settle(!isName);
      if (isName) return (typed.value = opensBox ? "" : first), typed.focus();
      if (key === "Enter") return event.preventDefault();
    }
    if (key in ARROWS && onArrow?.(...ARROWS[key], target)) return event.preventDefault();
    if (!enabled.checked || event.repeat) return;
    if (key === "Enter" && target.matches("a, button, summary")) return;
    // A name in the box goes before the model's answer, wherever the focus is.
    if (key === "Enter" && one("#stage") && typed.value) return typed.form.querySelector("button").click();
    const control = key !== " " && all("[data-key]").find((c) => c.dataset.key.split(" ").includes(key.toLowerCase()));
    if (typed && spells && (!control || (event.shiftKey && !/\d/.test(key)))) return (typed.value = ""), typed.focus();
    if (!control) return key === "Enter" && hint("Enter has nothing to confirm here. Choose a class, or type one.");
    event.preventDefault();
    hint(control.disabled ? "Not saved: the picture had not been shown yet. Press again." : "");
    if (!typed || !spells) return control.click();
    control.classList.add("pressed");
    typed.placeholder = `${key}…`;
    const wait = /\d/.test(key) ? WAITS.digit : begins(key) ? WAITS.initial : WAITS.letter;
    pending = { key, control, time: event.timeStamp, wasReady: !control.disabled, timer: setTimeout(() => settle(true), wait) };
  });
  document.addEventListener("pointerdown", () => pending && settle(false));
}

function viewer(stage) {
  const picture = one("#picture"), second = one("#second"), caption = one("#caption");
  const both = stage.parentElement, pointers = new Map();
  let scale = 1, x = 0, y = 0;

  function place() {
    const within = (value, side) => Math.max(-side * (scale - 1) / 2, Math.min(side * (scale - 1) / 2, value));
    [x, y] = [within(x, stage.clientWidth), within(y, stage.clientHeight)];
    picture.style.transform = second.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    both.classList.toggle("zoomed", scale > 1);
    one("#zoom").textContent = scale > 1 ? `${scale.toFixed(1)}×` : "Fit";
  }

  // The point under the pointer stays where it is.
  function zoom(factor, at) {
    const box = (at?.target.closest(".stage") ?? stage).getBoundingClientRect();
    const [dx, dy] = at ? [at.clientX - box.x - box.width / 2, at.clientY - box.y - box.height / 2] : [0, 0];
    const ratio = Math.max(1, Math.min(32, scale * factor)) / scale;
    [scale, x, y] = [scale * ratio, dx + (x - dx) * ratio, dy + (y - dy) * ratio];
    place();
  }

  for (const button of all("[data-zoom]")) button.onclick = () => zoom(Number(button.dataset.zoom));
  both.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 400), event);
  });
  both.ondblclick = (event) => zoom(scale > 1 ? 0 : 3, event);
  both.onpointerdown = (event) => {
    event.target.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  both.onpointerup = both.onpointercancel = (event) => pointers.delete(event.pointerId);
  both.onpointermove = (event) => {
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

  function showBeside(button) {
    const kind = button?.dataset.kind;
    for (const other of all("[data-shows]")) other.ariaPressed = String(other === button);
    for (const legend of all("[data-legend]")) legend.hidden = legend.dataset.legend !== kind;
    one("#beside").hidden = !button;
    place();
    if (!button) return;
    second.className = `${kind} working`; // the last map must not pass for this one
    second.onload = () => (second.className = kind);
    second.src = `${button.dataset.shows}&class=${encodeURIComponent(one("#explained").value)}`;
  }
  for (const button of all("[data-shows]")) button.onclick = () => showBeside(button.ariaPressed === "false" ? button : null);
  // After a choice with the mouse, the keys must label the case again.
  one(".tools").addEventListener("click", (event) => event.detail && stage.focus());
  let clicked = false;
  one("#explained").onpointerdown = () => (clicked = true);
  one("#explained").onblur = () => (clicked = false);
  one("#explained").onchange = () => (showBeside(one("[data-kind=heat]")), clicked && stage.focus());

  if (!picture.complete) caption.textContent = "Loading the picture…";
  picture.onload = () => (caption.textContent = "");
  picture.onerror = () => (caption.textContent = "The picture cannot be shown. Its file may have been removed.");
  if (picture.complete && !picture.naturalWidth) picture.onerror();
  seen(picture).then(allowDecisions);
}

// The selection is kept by each image's id and revision, so no tick can pass to another image.
function grid(list) {
  const boxes = all("#grid input"), typed = one("#typed"), address = new URL(location);
  address.searchParams.delete("tab");
  address.searchParams.sort();
  const key = `ticks ${address}`, ticks = new Set(load(key, []));
  function count() {
    for (const box of boxes) if (!box.disabled) ticks[box.checked ? "add" : "delete"](box.value);
    const selected = boxes.filter((box) => box.checked).length;
    sessionStorage.setItem(key, JSON.stringify([...ticks]));
    one("#selected").textContent = `${selected} selected`;
    allowDecisions(selected > 0);
  }
  for (const box of boxes) {
    box.checked = false;
    seen(box.nextElementSibling).then(() => {
      [box.disabled, box.checked] = [false, ticks.has(box.value)];
      if (box === boxes[0] && document.activeElement === document.body) box.focus({ preventScroll: true });
      count();
    });
  }
  list.onchange = count;
  // The bar may hide whole rows. "All" must not take a picture that was never in sight.
  const unseen = new Set(boxes), below = one("#below");
  const sight = new IntersectionObserver((entries) => {
    for (const entry of entries) if (entry.intersectionRatio >= 0.7) unseen.delete(entry.target.previousElementSibling);
    [below.textContent, below.hidden] = [`${unseen.size} more further down ↓`, !unseen.size];
  }, { threshold: 0.7, rootMargin: `0px 0px -${one(".bar").offsetHeight}px 0px` });
  for (const box of boxes) sight.observe(box.nextElementSibling);
  below.onclick = () => {
    const first = boxes.find((box) => unseen.has(box));
    first.scrollIntoView(), first.focus({ preventScroll: true });
  };
  // After a click on one of these, Enter must save, and not press the button again.
  const toGrid = () => !list.contains(document.activeElement) && one("#grid input:enabled")?.focus({ preventScroll: true });
  one("#all").onclick = () => {
    const open = boxes.filter((box) => !box.disabled && !unseen.has(box) && !("done" in box.dataset));
    const select = open.some((box) => !box.checked);
    for (const box of boxes) box.checked = select && open.includes(box);
    count(), toGrid();
  };
  for (const button of all("[data-fills]")) button.onclick = () => ((typed.value = button.dataset.fills), toGrid());
  one("#next")?.addEventListener("click", (event) => {
    if (unseen.size) event.preventDefault(), below.click();
    else if (boxes.some((box) => box.checked) && !confirm("The selected images have not been saved. Go on all the same?")) event.preventDefault();
  });
  one("#enlarge").onclick = () => (document.activeElement.closest("#grid li") ?? list).querySelector("[data-enlarges]")?.click();
  onArrow = (dx, dy, target) => {
    const columns = getComputedStyle(list).gridTemplateColumns.split(" ").length;
    (boxes.includes(target) ? boxes[boxes.indexOf(target) + dx + dy * columns] : boxes[0])?.focus();
    return true;
  };
  count();
}

function lightbox(dialog) {
  const tiles = all("[data-enlarges]").map((button) => button.closest("li")), tick = dialog.querySelector("input");
  let at = 0;
  const box = () => tiles[at].querySelector("input");
  function show(index) {
    if (!tiles[index]) return;
    at = index;
    const picture = Object.assign(new Image(), { alt: "", src: tiles[at].querySelector("img").dataset.whole });
    dialog.querySelector("img").replaceWith(picture); // the last picture must not linger under this one's tick
    one("#large-name").textContent = tiles[at].querySelector(".caption").textContent;
    [tick.parentElement.hidden, tick.checked] = [!box(), box()?.checked];
    if (!dialog.open) dialog.showModal(), dialog.focus();
  }
  function toggle() {
    box()?.click();
    tick.checked = box()?.checked;
  }
  tiles.forEach((tile, index) => (tile.querySelector("[data-enlarges]").onclick = () => show(index)));
  for (const button of all("[data-step]:is(button)")) {
    button.onclick = () => (Number(button.dataset.step) ? show(at + Number(button.dataset.step)) : dialog.close());
  }
  tick.onchange = toggle;
  dialog.onclose = () => document.activeElement.id === "typed" || box()?.focus(); // typing may have begun
  dialog.onkeydown = (event) => {
    event.stopPropagation();
    if (event.key in ARROWS) show(at + ARROWS[event.key][0] + ARROWS[event.key][1]);
    else if (event.key === " " && event.target !== tick) toggle();
    else if (event.key.toLowerCase() === "z") dialog.close();
    else return;
    event.preventDefault();
  };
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

if (ownTab()) {
  keys();
  if (one("#stage")) viewer(one("#stage"));
  else if (one("#grid")) grid(one("#grid"));
  else Promise.all(all(".strip img").map(seen)).then(allowDecisions);
  if (one("#large")) lightbox(one("#large"));
  watch();
}
