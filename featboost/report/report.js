// The controls of a run's report. It follows viewer.js in the same script.

// Older browsers do not open the closed element that a link points into.
for (const link of document.querySelectorAll(".matrix a")) {
  link.onclick = () => {
    getElement(link.hash.slice(1)).closest("details").open = true;
  };
}

const copyButton = getElement("copy-methods");
copyButton.hidden = false;
copyButton.onclick = async () => {
  const text = [...getElement("methods-text").querySelectorAll("p, h3, li")]
    .map((element) => element.textContent.trim())
    .join("\n\n");
  try {
    await navigator.clipboard.writeText(text);
    getElement("copy-status").textContent = "Copied.";
  } catch {
    getSelection().selectAllChildren(getElement("methods-text"));
    getElement("copy-status").textContent = "The browser blocked the clipboard. The text is selected: copy it now.";
  }
};

const bagSearch = getElement("bag-search");
if (bagSearch) {
  bagSearch.parentElement.hidden = false;
  bagSearch.oninput = () => {
    const query = bagSearch.value.trim().toLowerCase();
    for (const row of getElement("bag-index").tBodies[0].rows) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(query);
    }
  };
}
