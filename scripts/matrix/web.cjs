// Runs models in the onnxruntime-web of the current folder. Each line in is a job, each line out a result.
const fs = require("fs");
const path = require("path");
const ort = require(require.resolve("onnxruntime-web", { paths: [process.cwd()] }));

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, int32: Int32Array, int64: BigInt64Array,
  float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};

function decode({ type, dims, data }) {
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(data, "base64")).buffer), dims);
}

function encode({ type, dims, data }) {
  return { type, dims, data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64") };
}

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));

async function run({ model, feed }) {
  const { dir, base } = path.parse(model);
  const externalData = fs.readdirSync(dir).filter((name) => name.startsWith(`${base}.`) && name.endsWith(".data"))
    .map((name) => ({ path: name, data: fs.readFileSync(path.join(dir, name)) }));
  const session = await ort.InferenceSession.create(fs.readFileSync(model), { externalData, logSeverityLevel: 4 });
  try {
    return mapValues(await session.run(mapValues(feed, decode)), encode);
  } finally {
    await session.release();
  }
}

(async () => {
  ort.env.wasm.numThreads = 1;
  console.log(JSON.stringify(ort.env.versions.web));
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await run(JSON.parse(line)).catch(String)));
  }
})();
