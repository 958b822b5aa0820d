// Keeps chats' records in IndexedDB, which has room for images. Any function here may reject.

import { VERSION } from "./chat.js";

/** Names this page's storage. Servers under different paths of one origin share nothing. */
export const SCOPE = `halfbyte:${location.pathname}`;

let connection = null;

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(SCOPE, VERSION);
    request.onupgradeneeded = () => {
      const chats = request.result.createObjectStore("chats", { keyPath: "id" });
      chats.createIndex("listing", ["updated", "title"]);
    };
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const database = request.result;
      database.onclose = database.onversionchange = () => {
        database.close(); // or a later version, in another tab, could not upgrade it
        connection = null;
      };
      resolve(database);
    };
  });
}

/** Runs `work(store)` in a transaction, and resolves to what it returned once that is committed. */
async function transact(mode, work) {
  connection ??= connect().catch((error) => {
    connection = null;
    throw error;
  });
  const transaction = (await connection).transaction("chats", mode);
  const outcome = work(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(outcome);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const read = async (id) => (await transact("readonly", (chats) => chats.get(id))).result;

export const remove = (id) => transact("readwrite", (chats) => chats.delete(id));

/** Resolves to a map from each id to {updated, title}, without reading any messages. */
export function list() {
  return transact("readonly", (chats) => {
    const entries = new Map();
    chats.getAllKeys().onsuccess = ({ target }) => {
      for (const id of target.result) entries.set(id, { updated: 0, title: "Unreadable chat" });
      chats.index("listing").openKeyCursor().onsuccess = ({ target: { result: cursor } }) => {
        if (!cursor) return;
        entries.set(cursor.primaryKey, { updated: cursor.key[0], title: String(cursor.key[1]) });
        cursor.continue();
      };
    };
    return entries;
  });
}

/**
 * Puts `record`, or nothing if it is null, in place of that revision of a chat.
 * Resolves to false, having changed nothing, if another revision is there.
 */
export async function replace(id, revision, record) {
  const isFree = (stored) => stored === undefined || stored.revision === revision;
  const found = await transact("readwrite", (chats) => {
    const request = chats.get(id);
    request.onsuccess = () => {
      if (!isFree(request.result)) return;
      if (record) chats.put(record);
      else chats.delete(id);
    };
    return request;
  });
  return isFree(found.result);
}
