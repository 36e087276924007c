// Runs a model in node-llama-cpp, and prints prompt and decode tokens per second: node from_node.mjs MODEL
import { getLlama } from "node-llama-cpp";

const llama = await getLlama({ gpu: false, build: "never" });
const model = await llama.loadModel({ modelPath: process.argv[2] });
const sequence = (await model.createContext({ contextSize: 512, threads: 2 })).getSequence();
const prompt = model.tokenize("Once upon a time, in a land far away, ".repeat(12));
const times = [performance.now()];
for await (const _ of sequence.evaluate(prompt, { temperature: 0, yieldEogToken: true }))
    if (times.push(performance.now()) > 65) break;
console.log((1000 * prompt.length) / (times[1] - times[0]), (1000 * (times.length - 2)) / (times.at(-1) - times[1]));
