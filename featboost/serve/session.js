// The state that survives a reload. sessionStorage belongs to one tab and ends with it.

// A browser can restore a closed tab with its storage, so stored results expire.
const EXPIRY_MS = 60 * 60 * 1000;
// The thumbnails of 200 results at this size fit in a tab's 5 MB quota.
const THUMBNAIL_SIZE = 160;
const PREFIX = `featboost ${location.pathname} `;

// A browser that blocks storage throws on any access.
function tryStorage(operation) {
  try {
    return operation(sessionStorage) ?? null;
  } catch {
    return null;
  }
}

const readItem = (key) => tryStorage((storage) => JSON.parse(storage.getItem(PREFIX + key)));

// Returns whether the value was stored.
function writeItem(key, value) {
  return tryStorage((storage) => {
    storage.setItem(PREFIX + key, JSON.stringify(value));
    return true;
  });
}

function removeItems(keyPrefix) {
  tryStorage((storage) => Object.keys(storage)
    .filter((key) => key.startsWith(PREFIX + keyPrefix))
    .forEach((key) => storage.removeItem(key)));
}

const recordActivity = () => writeItem("active", Date.now());
if (Date.now() - readItem("active") > EXPIRY_MS) removeItems("");
for (const type of ["pageshow", "pagehide"]) addEventListener(type, recordActivity);
setInterval(recordActivity, EXPIRY_MS / 60);

let token = readItem("token");

// Takes a link that `featboost serve` printed, or its token alone.
export function setToken(link) {
  token = link.trim().split("#token=").at(-1).replace(/[^\w.~+/=-]/g, "");
  return writeItem("token", token);
}

// The token is removed from the address bar, where it would be printed or shown with the page.
export function getToken() {
  if (location.hash.startsWith("#token=") && setToken(location.hash)) {
    history.replaceState(null, "", location.pathname);
  }
  return token;
}

export const loadState = () => readItem("state");
export const loadThumbnails = (resultId) => readItem(`thumbnails ${resultId};`);
export const removeThumbnails = (resultId) => removeItems(`thumbnails ${resultId};`);

// Returns whether `state` was stored. Thumbnails are evicted to make room for it.
export function saveState(state) {
  if (writeItem("state", state)) return true;
  removeItems("thumbnails");
  return writeItem("state", state);
}

// `isCurrent` is checked after the downscaling, during which the result may have been cleared.
export async function saveThumbnails(resultId, images, isCurrent) {
  const thumbnails = await Promise.all(images.map(async (image) => ({ ...image, src: await downscale(image.src) })));
  if (isCurrent()) writeItem(`thumbnails ${resultId};`, thumbnails);
}

export function clearResults() {
  removeItems("state");
  removeItems("thumbnails");
}

async function downscale(src) {
  const image = new Image();
  await new Promise((resolve, reject) => Object.assign(image, { onload: resolve, onerror: reject, src }));
  const canvas = Object.assign(document.createElement("canvas"), { width: THUMBNAIL_SIZE, height: THUMBNAIL_SIZE });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(image, 0, 0, THUMBNAIL_SIZE, THUMBNAIL_SIZE);
  return canvas.toDataURL("image/jpeg", 0.75);
}
