// Shows an `.enlargeable` element in a dialog. It only copies what the page already contains.
const getElement = (id) => document.getElementById(id);
const viewer = getElement("viewer");
let currentItem;

function showItem(item) {
  if (!item) return;
  currentItem = item;
  const copy = item.cloneNode(true);
  copy.querySelectorAll(".heated").forEach((element) => element.remove());
  copy.querySelectorAll("details").forEach((details) => (details.open = true));
  for (const opener of copy.querySelectorAll(".opener")) {
    for (const name of ["role", "tabindex", "title"]) opener.removeAttribute(name);
  }
  getElement("viewer-content").replaceChildren(copy);
  getElement("viewer-heatmap-field").hidden = !copy.querySelector(".heatmap");
  getElement("previous").disabled = !item.previousElementSibling;
  getElement("next").disabled = !item.nextElementSibling;
  if (!viewer.open) viewer.showModal();
}

for (const opener of document.querySelectorAll(".enlargeable .opener")) {
  Object.assign(opener, { tabIndex: 0, role: "button", title: "Enlarge" });
  opener.onclick = (event) => {
    getElement("viewer-heatmap").checked = Boolean(event.target.closest(".heated") || getElement("show-heatmaps")?.checked);
    showItem(opener.closest(".enlargeable"));
  };
  opener.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    opener.click();
  };
}

getElement("previous").onclick = () => showItem(currentItem.previousElementSibling);
getElement("next").onclick = () => showItem(currentItem.nextElementSibling);
getElement("close").onclick = () => viewer.close();
document.addEventListener("keydown", (event) => {
  const id = { ArrowLeft: "previous", ArrowRight: "next", h: "viewer-heatmap" }[event.key];
  if (viewer.open && id && !event.ctrlKey && !event.metaKey && !event.altKey) getElement(id).click();
});
