// npm install && node main.js [HOST:PORT]

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync("layaway/v1/router.proto", {
  includeDirs: [fileURLToPath(new URL("../../../protos", import.meta.url))],
  defaults: true,
  oneofs: true,
});
const { RouterService } = grpc.loadPackageDefinition(definition).layaway.v1;
const router = new RouterService(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());
const generateOnce = promisify(router.generateOnce.bind(router));
const clearState = promisify(router.clearState.bind(router));

const metadata = new grpc.Metadata();
if (process.env.LAYAWAY_API_KEY) metadata.set("authorization", `Bearer ${process.env.LAYAWAY_API_KEY}`);

const session = "node-example";
const params = { temperature: 0, maxTokens: 32 };
const messages = [{ role: "user", content: "What is the capital of France?" }];

async function stream() {
  for await (const response of router.generate({ messages, params, session }, metadata)) {
    if (response.event === "route") console.log(`worker: ${response.route.worker}`);
    if (response.event === "token") process.stdout.write(response.token.text);
    if (response.event === "result") messages.push({ role: "assistant", content: response.result.text });
  }
  console.log();
}

async function cancel() {
  const call = router.generate({ prompt: "Once upon a time", params: { ignoreEos: true } }, metadata);
  try {
    for await (const response of call) {
      if (response.event === "token") call.cancel();
    }
  } catch (error) {
    if (error.code !== grpc.status.CANCELLED) throw error;
    console.log("cancelled");
  }
}

async function handleError() {
  try {
    await generateOnce({ model: "no-such-model", messages }, metadata);
  } catch (error) {
    if (error.code !== grpc.status.NOT_FOUND) throw error;
    console.log(`not found: ${error.details}`);
  }
}

async function saveAndRestore() {
  const chunks = await router.saveState({ session }, metadata).toArray();
  await clearState({ session }, metadata);

  const restored = await new Promise((resolve, reject) => {
    const upload = router.restoreState(metadata, (error, answer) => (error ? reject(error) : resolve(answer)));
    for (const { data } of chunks) upload.write({ session, data });
    upload.end();
  });
  console.log(`restored: ${restored.tokens} tokens`);

  messages.push({ role: "user", content: "And of Italy?" });
  const { result } = await generateOnce({ messages, params, session }, metadata);
  console.log(`${result.text}\nreused: ${result.usage.reusedTokens} tokens`);
}

try {
  await stream();
  await cancel();
  await handleError();
  await saveAndRestore();
} finally {
  router.close();
}
