// The HTTP API. EventSource cannot send a header, so the live stream is read through fetch.
async function request(path, options = {}) {
  const headers = { authorization: `Bearer ${sessionStorage.token}` };
  const response = await fetch(path, { ...options, headers });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const get = async (route, query = {}) => (await request(`${route}?${new URLSearchParams(query)}`)).json();
export const post = async (route, body) => (await request(route, { method: "POST", body: JSON.stringify(body) })).json();

export async function follow(session, signal, receive) {
  while (!signal.aborted) {
    try {
      const response = await request(`/api/live?${new URLSearchParams({ session })}`, { signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", read; !(read = await reader.read()).done; ) {
        const events = (rest + read.value).split("\n\n");
        rest = events.pop();
        for (const event of events) receive(JSON.parse(event.slice("data: ".length)));
      }
    } catch {
      if (signal.aborted) return;
    }
    receive({ type: "offline" });
    await new Promise((resume) => setTimeout(resume, 2000));
  }
}
