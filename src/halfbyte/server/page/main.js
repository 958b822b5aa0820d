// Starts the chat page. Importing a part of it connects that part to its elements.

import "./composer.js";
import { $ } from "./dom.js";
import "./header.js";
import "./notices.js";
import { watchServer } from "./server.js";
import { openAddressedChat } from "./sidebar.js";
import "./transcript.js";

openAddressedChat();
$("prompt").disabled = false; // only now can it keep what is typed
$("prompt").focus();
watchServer();
