// node serve.mjs FOLDER_OF_NODE_MODULES PORT: the reference server over HTTP, on loopback alone.
// Without a port: a server over stdio, whose tool has the schemas that zod makes.
import { createRequire } from "node:module";
import { Server } from "node:net";

const [installed, port] = process.argv.slice(2);
if (port) {
  const { listen } = Server.prototype;
  Server.prototype.listen = function (_, ready) {
    return listen.call(this, Number(port), "127.0.0.1", ready);
  };
  await import(`${installed}/node_modules/@modelcontextprotocol/server-everything/dist/transports/streamableHttp.js`);
} else {
  const require = createRequire(`${installed}/`);
  const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
  const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
  const z = require("zod/v4");
  const shape = {
    point: z.tuple([z.number(), z.string()]),
    every: z.iso.duration(),
    host: z.hostname(),
    mood: z.emoji(),
    code: z.string().regex(/^[A-Z]+$/),
  };
  const server = new McpServer({ name: "zod", version: "1" });
  server.registerTool("echo", { inputSchema: shape, outputSchema: shape }, (given) => ({
    content: [],
    structuredContent: given,
  }));
  await server.connect(new StdioServerTransport());
}
