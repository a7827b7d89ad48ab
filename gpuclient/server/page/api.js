// Requests to the server, with its key. Paths are relative, so that a proxy may serve the page under a prefix.
import { byId } from "./dom.js";

let key = sessionStorage.getItem("key") ?? "";
let asking = null; // shared by all requests that wait for a key

function askForKey() {
  asking ??= new Promise(resolve => {
    byId("key-refused").hidden = !key;
    byId("key-dialog").showModal();
    byId("key-dialog").onclose = () => {
      key = byId("key").value.trim();
      byId("key").value = "";
      sessionStorage.setItem("key", key);
      asking = null;
      resolve();
    };
  });
  return asking;
}

// A header takes one byte for each character.
const asBytes = text => String.fromCharCode(...new TextEncoder().encode(text));

async function request(path, options = {}) {
  for (;;) {
    const tried = key;
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server does not answer");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    if (response.status !== 401) throw new Error(body?.error?.message ?? `Status ${response.status}`);
    if (tried === key) await askForKey();
  }
}

export const getJson = async path => (await request(path)).json();

// Yields each event of a stream in OpenAI's format. One that ends before [DONE] is an error.
export async function* postForEvents(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer ended");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
