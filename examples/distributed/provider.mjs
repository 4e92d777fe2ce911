// Provides the tool `slugify` from Node, with no dependency. docs/reference/wire-format.md explains each message.
//   node provider.mjs [nats://127.0.0.1:4222] [NAMESPACE]
// It speaks just enough of the NATS protocol for a local server. A real service would use a NATS client, which also
// reconnects and authenticates.
import { randomBytes } from "node:crypto";
import { connect } from "node:net";

const [url = "nats://127.0.0.1:4222", namespace = "default"] = process.argv.slice(2);
const provider = randomBytes(10).toString("hex");
const key = `$KV.quiesce-${namespace}-mounts.${provider}.0`;

const advertisement = {
  format: 1,
  provider,
  worker: `node-${process.pid}`,
  tools: [
    {
      name: "slugify",
      description: "Turn a title into the last part of a URL.",
      effect: "none",
      input_schema: { type: "object", properties: { title: { type: "string" } }, required: ["title"] },
      output_schema: { type: "string" },
    },
  ],
};

function slugify({ title }, say) {
  const words = title.toLowerCase().match(/[\p{L}\p{N}]+/gu);
  if (!words) throw new Error("the title has no letters or digits");
  say({ type: "output", kind: "progress", data: `${words.length} words` });
  return words.join("-");
}

function receive(frame) {
  if (frame.type !== "call") return; // a tool this quick has nothing to cancel
  const say = (answer) => publish(`_quiesce.${namespace}.call.${frame.id}`, answer);
  try {
    say({ type: "result", value: slugify(frame.args, say) });
  } catch (error) {
    say({ type: "error", message: error.message, retry: false });
  }
}

const { hostname, port } = new URL(url);
const socket = connect(Number(port || 4222), hostname);

function publish(subject, value) {
  const json = JSON.stringify(value);
  socket.write(`PUB ${subject} ${Buffer.byteLength(json)}\r\n${json}\r\n`);
}

let unread = Buffer.alloc(0);
socket.on("data", (chunk) => {
  unread = Buffer.concat([unread, chunk]);
  for (let end; (end = unread.indexOf("\r\n")) >= 0; ) {
    const [operation, ...fields] = unread.toString("utf8", 0, end).split(" ");
    let next = end + 2;
    if (operation === "MSG") {
      next += Number(fields.at(-1)) + 2;
      if (unread.length < next) return;
      try {
        receive(JSON.parse(unread.toString("utf8", end + 2, next - 2)));
      } catch {
        console.error("ignored a message that is not whole JSON");
      }
    } else if (operation === "PING") {
      socket.write("PONG\r\n");
    }
    unread = unread.subarray(next);
  }
});
socket.on("close", () => process.exit(1));

socket.write(`CONNECT {"verbose":false}\r\nSUB _quiesce.${namespace}.provider.${provider} 1\r\n`);
publish(key, advertisement);
setInterval(() => publish(key, advertisement), 2000);
