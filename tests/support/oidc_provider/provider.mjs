// npm's oidc-provider on loopback: node provider.mjs FOLDER_OF_NODE_MODULES PORT CLIENT_AS_JSON
// Anybody may sign in under any name. Its own demo pages load a font from outside, so this serves a form.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";

const [installed, port, client] = process.argv.slice(2);
const { Provider } = await import(createRequire(`${installed}/`).resolve("oidc-provider"));
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(`http://localhost:${port}`, {
  clients: [JSON.parse(client)],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  claims: { openid: ["sub"], email: ["email", "email_verified"] },
  features: { devInteractions: { enabled: false } },
  renderError: (context, out) => { context.body = out; },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.org`, email_verified: sub !== "unverified" }),
  }),
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><label>Login <input name="login"></label><button>Go</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("login");
  if (!accountId) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const protocol = provider.callback();
createServer((request, response) => (request.url.startsWith("/interaction/") ? interact : protocol)(request, response))
  .listen(Number(port), "127.0.0.1", () => console.log("listening"));
