// The pages work without this. It keeps a live one up to date, and spares forms their button.

const PERIOD_MS = 1000;

async function refresh() {
  const response = await fetch(location.href);
  if (response.status === 401) return location.reload();
  if (response.status >= 429) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [stale, fresh] = [document.querySelector("main"), page.querySelector("main")];
  if (!inUse(stale)) stale.replaceWith(fresh);
}

// Replacing what the visitor is pressing, selecting or tabbing through would lose it.
function inUse(main) {
  return !getSelection().isCollapsed || main.querySelector(":active, :focus-visible") !== null;
}

async function follow() {
  while (document.querySelector("main[data-live]")) {
    await new Promise((resume) => setTimeout(resume, PERIOD_MS));
    if (document.hidden) continue;
    const answered = await refresh().then(() => true, () => false);
    document.getElementById("offline").hidden = answered;
  }
}

document.addEventListener("change", (event) => {
  event.target.closest("form[data-submit-on-change]")?.submit();
});
follow();
