// The memory plan, as a bar for each place.
import { byId, element, formatCount } from "./dom.js";

const TITLES = { vram: "VRAM", ram: "Client's RAM", daemon: "Daemon's RAM", file: "Model file" };

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function poolElement(tag, pool, ...children) {
  const made = element(tag, { title: `${pool.name}: ${pool.detail}` }, ...children);
  made.dataset.pool = pool.name;
  return made;
}

// VRAM is drawn against its budget. The places in host memory share one scale, so that their bars compare.
function drawPlace(plan, place) {
  const pools = plan.pools.filter(pool => pool.place === place && pool.bytes).sort((a, b) => b.bytes - a.bytes);
  const isVram = place === "vram";
  const scale = isVram ? plan.settings.vram_bytes.value : Math.max(plan.ram_bytes, plan.daemon_bytes, plan.file_bytes);
  const parts = pools.map(pool => {
    const part = poolElement("span", pool);
    part.style.width = `${100 * pool.bytes / scale}%`;
    return part;
  });
  const total = formatSize(plan[`${place}_bytes`]) + (isVram ? ` of ${formatSize(scale)}` : "");
  const label = pool => poolElement("li", pool, `${pool.name.replaceAll("_", " ")} ${formatSize(pool.bytes)}`);
  return element("div", { className: "place" },
                 element("p", {}, element("b", {}, TITLES[place]), total),
                 element("div", { className: "bar" }, ...parts),
                 element("ul", {}, ...pools.map(label)));
}

export function drawPlan(plan) {
  byId("plan-summary").textContent = `${plan.device} · context ${formatCount(plan.context)}`;
  const places = Object.keys(TITLES).filter(place => plan[`${place}_bytes`]);
  byId("plan").replaceChildren(...places.map(place => drawPlace(plan, place)));
}
