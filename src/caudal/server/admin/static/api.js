// Without the credentials that the page's own address may hold, which fetch rejects.
const BASE = `${location.origin}${location.pathname}api/`;

/** GET a path, or POST a body to it. A failure throws the server's explanation. */
export async function api(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(BASE + path, body ? post : {}).catch(() => {
    throw new Error("Caudal cannot be reached.");
  });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `Caudal answered ${response.status}.`);
}
