// Pages arrive whole from the server. This keeps them up to date, sends their forms, and calls the codec server.
// It never builds markup from text.

const root = document.documentElement;
const HIGHLIGHTED_LENGTH_MAX = 200_000;
/** A string with its colon if it is a key, an empty object or array, a bracket or comma, or a bare value. */
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"(?:\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s{}[\],"]+/g;
/** The server's markup for each element that has been rewritten here. */
const originals = new WeakMap();

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function toast(text) {
  const box = document.getElementById("toast");
  box.textContent = text;
  setTimeout(() => box.textContent === text && box.replaceChildren(), 4000);
}

async function fetchPage(url, options) {
  const response = await fetch(url, options);
  const text = await response.text();
  const page = new DOMParser().parseFromString(text, "text/html");
  localize(page);
  const outcome = page.querySelector("main > .outcome, .gate .outcome")?.children;
  return { response, page, outcome: outcome ? [...outcome] : [element("p", "error", text)] };
}

function localize(scope) {
  const today = new Date();
  for (const time of scope.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const options = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
    if (date.toDateString() !== today.toDateString())
      Object.assign(options, { month: "short", day: "numeric" });
    if (date.getFullYear() !== today.getFullYear()) options.year = "numeric";
    time.textContent = formatter(options).format(date);
    time.title = time.dateTime;
  }
}

const formatters = {};
function formatter(options) {
  // `localize` only ever adds options, so their number tells the formats apart.
  const key = Object.keys(options).length;
  formatters[key] ??= new Intl.DateTimeFormat(undefined, options);
  return formatters[key];
}

// Payloads

/** Works on the text itself, because parsing would round large numbers. */
function layOut(code, json) {
  let value;
  try {
    if (json.length > HIGHLIGHTED_LENGTH_MAX) throw new RangeError();
    value = JSON.parse(json);
  } catch {
    return code.replaceChildren(json);
  }
  if (typeof value === "string" && code.closest(".trace")) return code.replaceChildren(visible(value));
  code.replaceChildren();
  let depth = 0;
  const newline = (step) => {
    depth += step;
    return `\n${"  ".repeat(Math.min(depth, 30))}`;
  };
  for (const [token] of json.matchAll(JSON_TOKEN)) {
    if (token === "{" || token === "[") code.append(token + newline(1));
    else if (token === "}" || token === "]") code.append(newline(-1) + token);
    else if (token === ",") code.append(token + newline(0));
    else if (token.endsWith(":")) code.append(element("span", "key", readable(token.slice(0, -1))), ": ");
    else if (token.startsWith('"')) code.append(element("span", "string", readable(token)));
    else code.append(element("span", "value", token));
  }
}

/** Some SDKs escape every character beyond ASCII. */
const readable = (string) => visible(JSON.stringify(JSON.parse(string)));

function visible(text) {
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu, escaped);
}

const fromBase64 = (text = "") => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const toBase64 = (text) =>
  btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));

async function callCodec(path, namespace, payloads) {
  try {
    const response = await fetch(`${root.dataset.codec}/${path}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Namespace": namespace },
      credentials: "codecCookies" in root.dataset ? "include" : "omit",
      body: JSON.stringify({ payloads }),
    });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const answer = await response.json();
    if (answer.payloads?.length !== payloads.length) throw new Error("a wrong number of payloads");
    return answer.payloads;
  } catch (error) {
    throw new Error(`The codec server at ${root.dataset.codec} did not ${path}: ${error.message}`);
  }
}

async function decode(box) {
  try {
    const [payload] = await callCodec("decode", box.dataset.namespace, [JSON.parse(box.dataset.encoded)]);
    const encoding = atob(payload.metadata?.encoding ?? "");
    const code = element("code", "", encoding === "binary/null" ? "null" : payload.data);
    const note =
      encoding.startsWith("json/") || encoding === "binary/null" ? "Decoded" : `${encoding}, in Base64`;
    box.replaceChildren(element("small", "", note), code);
    if (encoding.startsWith("json/")) layOut(code, new TextDecoder().decode(fromBase64(payload.data)));
  } catch (error) {
    box.prepend(element("small", "warning", error.message));
  }
}

/** Lays out the payloads that have come into view, and loads what was left out until then. */
function fillInVisible() {
  for (const box of document.querySelectorAll(".payload, [data-load]")) {
    if (originals.has(box) || box.closest("details:not([open]), dialog:not([open])")) continue;
    originals.set(box, box.outerHTML);
    const code = box.querySelector("code");
    if (code) layOut(code, code.textContent);
    if (box.dataset.encoded) decode(box);
    if (box.dataset.load) load(box);
  }
}

async function load(box) {
  const failed = () => ({ outcome: [element("p", "error", "The server did not answer.")] });
  box.replaceChildren(...(await fetchPage(box.dataset.load).catch(failed)).outcome);
  fillInVisible();
}

// Live updates

/** Changes only what differs, so that focus, selection, scrolling and what is open all stay. */
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (originals.has(old)) {
    if (originals.get(old) !== fresh.outerHTML) old.replaceWith(fresh);
    return;
  }
  if (old.matches("dialog[open], form.search")) return;
  morphAttributes(old, fresh);
  morphChildren(old, fresh);
}

function morphAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

/** Pairs each fresh child with the next old one that has its key, and removes the old ones in between. */
function morphChildren(old, fresh) {
  const key = (node) => node.id || `${node.nodeName} ${node.classList?.[0]}`;
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let match = next;
    while (match && key(match) !== key(child)) match = match.nextSibling;
    if (!match) {
      old.insertBefore(child, next);
      continue;
    }
    while (match.previousSibling && next !== match) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    next = match.nextSibling;
    morph(match, child);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
}

async function keepLive(main, button) {
  let tookMs = 0;
  while (main.dataset.refresh > 0) {
    // A costly page asks less often, so that it takes little of the server.
    await new Promise((wake) =>
      setTimeout(wake, Math.max(main.dataset.refresh * 1000, Math.min(tookMs * 10, 60_000))),
    );
    if (document.hidden || button.ariaPressed === "false") continue;
    const began = performance.now();
    const { response, page } = await fetchPage(location.href).catch(() => ({}));
    tookMs = performance.now() - began;
    if ([401, 403, 404].includes(response?.status)) return location.reload();
    // A refusal has another title, and none of the page's controls.
    if (response?.ok && main.querySelector(".refusal")) return location.reload();
    button.textContent = response?.ok ? "Live" : "Offline";
    button.classList.toggle("offline", !response?.ok);
    if (response?.ok) morph(main, page.querySelector("main"));
    fillInVisible();
  }
  button?.remove();
}

// Forms

async function send(form) {
  const fields = new URLSearchParams(new FormData(form));
  const inputs = fields.getAll("input").filter((json) => json.trim());
  if (root.dataset.codec && inputs.length > 0) {
    // Once an input is encoded, the server cannot check that it is JSON.
    for (const json of inputs) JSON.parse(json);
    const plain = inputs.map((json) => ({
      metadata: { encoding: btoa("json/plain") },
      data: toBase64(json.trim()),
    }));
    fields.set(
      "encoded",
      JSON.stringify({ payloads: await callCodec("encode", root.dataset.namespace, plain) }),
    );
    fields.delete("input");
  }
  const { response, outcome } = await fetchPage(form.action, { method: "POST", body: fields });
  if (!response.redirected) return outcome;
  sessionStorage.done = form.dataset.done ?? "";
  form.closest("dialog")?.close();
  location.assign(response.url);
  return [];
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  event.preventDefault();
  if (form.matches(".search")) {
    const url = new URL(form.action);
    if (form.q.value) url.searchParams.set("q", form.q.value);
    return location.assign(url);
  }
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const outcome = await send(form).catch((error) => [element("p", "error", error.message)]);
  form.ariaBusy = null;
  form.querySelector(".outcome")?.replaceChildren(...outcome);
  fillInVisible();
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.opens) {
    document.getElementById(button.dataset.opens).showModal();
    fillInVisible();
  } else if (button?.matches("[data-closes]")) {
    button.closest("dialog").close();
  } else if (button?.matches("[data-repeats]")) {
    const input = button.previousElementSibling.cloneNode(true);
    button.before(input);
    Object.assign(input.querySelector("textarea"), { value: "" }).focus();
  } else if (button?.matches("[data-copy]")) {
    // A page without TLS has no clipboard, unless it is on this machine.
    getSelection().selectAllChildren(button.previousElementSibling);
    navigator.clipboard?.writeText(button.previousElementSibling.textContent).then(() => toast("Copied."));
  } else if (button?.id === "live") {
    button.ariaPressed = button.ariaPressed === "false";
    button.textContent = button.ariaPressed === "true" ? "Live" : "Frozen";
  } else if (button?.id === "theme") {
    const isDark = root.dataset.theme
      ? root.dataset.theme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
  }
});

document.addEventListener("keydown", (event) => {
  if (
    event.target.closest("input, textarea, select, dialog") ||
    event.ctrlKey ||
    event.metaKey ||
    event.altKey
  )
    return;
  const search = document.querySelector(".search input");
  if (event.key === "/") {
    event.preventDefault();
    if (search) search.select();
    else document.querySelector(".sidebar nav a[href$='/workflows']")?.click();
    search?.focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("tbody td:first-child a, .row > summary")];
    const place = rows.indexOf(document.activeElement);
    rows[Math.max(0, place + (event.key === "j" ? 1 : -1))]?.focus();
  }
});

document.addEventListener("toggle", fillInVisible, true);

document.addEventListener("DOMContentLoaded", () => {
  localize(document);
  fillInVisible();
  if (sessionStorage.done) toast(sessionStorage.done);
  sessionStorage.removeItem("done");
  keepLive(document.querySelector("main"), document.getElementById("live"));
});
