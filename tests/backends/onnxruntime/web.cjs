// node web.cjs MODEL < feeds.json > outputs.json: run a model in onnxruntime-web, on float32 inputs.
const fs = require("fs");
const ort = require("onnxruntime-web");

async function main() {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(process.argv[2]));
  const results = [];
  for (const feed of JSON.parse(fs.readFileSync(0, "utf8"))) {
    const tensors = Object.entries(feed).map(([name, { data, dims }]) => [name, new ort.Tensor("float32", data, dims)]);
    const outputs = await session.run(Object.fromEntries(tensors));
    results.push(session.outputNames.map((name) => Array.from(outputs[name].data)));
  }
  console.log(JSON.stringify(results));
}

main();
