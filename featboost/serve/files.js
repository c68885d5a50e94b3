// Lists the files of a drop or a file input. Each is named by its path from the selected directory.

// System files in a directory are skipped. Every other file gets a result or a rejection.
const isHidden = (name) => /^(\..*|__macosx|thumbs\.db|desktop\.ini)$/i.test(name);

const collator = new Intl.Collator(undefined, { numeric: true });
export const compareNames = (first, second) => collator.compare(first.name, second.name);

export function listSelectedFiles(fileList) {
  const uploads = [...fileList].map((file) => ({ name: file.webkitRelativePath || file.name, file }));
  if (!fileList[0]?.webkitRelativePath) return uploads;
  return uploads.filter(({ name }) => !name.split("/").slice(1).some(isHidden)).sort(compareNames);
}

export async function listDroppedFiles(dataTransfer) {
  // The browser empties `dataTransfer.items` at the first `await`.
  const items = [...dataTransfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const uploads = items.map(([entry, file]) =>
    entry?.isDirectory ? walkEntry(entry, entry.name) : { name: file.name, file });
  return (await Promise.all(uploads)).flat();
}

async function walkEntry(entry, name) {
  try {
    if (entry.isFile) return [{ name, file: await new Promise(entry.file.bind(entry)) }];
    const children = (await readDirectory(entry)).filter((child) => !isHidden(child.name));
    const uploads = children.sort(compareNames).map((child) => walkEntry(child, `${name}/${child.name}`));
    return (await Promise.all(uploads)).flat();
  } catch {
    return [{ name, file: null }];
  }
}

async function readDirectory(entry) {
  const reader = entry.createReader();
  const children = [];
  while (true) {
    // `readEntries` returns about 100 entries per call.
    const batch = await new Promise(reader.readEntries.bind(reader));
    if (!batch.length) return children;
    children.push(...batch);
  }
}

// Returns one `{ name, uploads }` for each request. With `joinsSeries`, a directory's DICOM files share one.
export function groupUploads(uploads, joinsSeries) {
  const requests = Map.groupBy(uploads, (upload) =>
    joinsSeries && mayBeDicom(upload.name) ? upload.name.slice(0, upload.name.lastIndexOf("/") + 1) : upload);
  return [...requests.values()].map((group) => ({ name: group[0].name, uploads: group }));
}

const mayBeDicom = (name) => /(\.(dcm|dicom|ima|\d+)|(^|\/)[^./]+)$/i.test(name);

// Returns a key of the name, size and modification time, which needs no read.
export const getFileStamp = ({ name, file }) => JSON.stringify([name, file?.size, file?.lastModified]);

// Returns the length and the FNV-1a hash. `crypto.subtle` is unavailable over plain HTTP.
export function hashBytes(bytes) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < bytes.length; index++) hash = Math.imul(hash ^ bytes[index], 0x01000193);
  return `${bytes.length}:${hash >>> 0}`;
}
