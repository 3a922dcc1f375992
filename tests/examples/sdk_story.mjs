// The story of test_transloadit_sdks.py, told by the Node SDK. It prints what it saw as JSON.
import { pathToFileURL } from 'node:url'
import { createRequire } from 'node:module'

const [endpoint, cappedKey, freeKey, file] = process.argv.slice(2)
if (new URL(endpoint).hostname !== '127.0.0.1') throw new Error('The endpoint must be on loopback.')

const sdk = createRequire(`${process.cwd()}/`).resolve('transloadit')
const { Transloadit } = await import(pathToFileURL(sdk))
const as = (authKey) =>
  new Transloadit({ endpoint, authKey, authSecret: process.env.ASSEMBLY_SIGNING_SECRET, validateResponses: true })

const stalled = await as(cappedKey).createAssembly({ expectedUploads: 1 })
const began = performance.now()
const second = await as(cappedKey).createAssembly()
const seconds = (performance.now() - began) / 1000
// This throws on any HTTP error, so what it returns came with a 200.
const expired = await as(cappedKey).getAssembly(stalled.assembly_id)

const uploaded = await as(freeKey).createAssembly({ files: { file }, waitForCompletion: true })
const replayed = await as(freeKey).replayAssembly(uploaded.assembly_id)
const waiting = await as(freeKey).createAssembly({ expectedUploads: 1 })
const cancelled = await as(freeKey).cancelAssembly(waiting.assembly_id)
console.log(JSON.stringify({ second, seconds, expired, uploaded, replayed, cancelled }))
