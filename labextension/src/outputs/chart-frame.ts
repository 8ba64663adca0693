/**
 * Draws a chart in a frame with no origin and no network. JupyterLab and an exported page both use this.
 *
 * The chart may come from any notebook file, and not only through the channels gate, so nothing here relies on
 * the gate's checks. Two frames are nested, because a frame may navigate itself unless the policy of its parent
 * forbids that. The chart is never part of their markup: it arrives as a message.
 */

import type { Order } from './messages';

export type Script = 'plotly' | 'vega';

const MIN_HEIGHT = 24;
const MAX_HEIGHT = 20_000;
const FIRST_HEIGHT = { plotly: 450, vega: 350 };
const FILL = 'display: block; width: 100%; height: 100%; border: 0';
const PNG = 'data:image/png;base64,';

// This runs first in the inner frame. No policy governs WebRTC, so it is removed. Once the library has run, a
// second policy forbids every further script, even one that has learnt the nonce. Only then is the chart read.
const START = `
  const { nonce } = document.currentScript;
  const add = (tag, values) => document.head.append(Object.assign(document.createElement(tag), values));
  for (const name of Object.getOwnPropertyNames(window)) if (name.includes('RTC')) delete window[name];
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = ({ data }) => {
    port1.onmessage = null;
    add('script', { nonce, textContent: data.script });
    add('meta', { httpEquiv: 'Content-Security-Policy', content: "script-src 'none'" });
    showChart(data.chart, request => port1.postMessage(request));
  };
  parent.parent.postMessage('chart', '*', [port2]);
`;

function documents(): string {
  const nonce = crypto.getRandomValues(new Uint32Array(4)).join('');
  const policy =
    `default-src 'none'; script-src 'nonce-${nonce}'; style-src 'unsafe-inline'; img-src data: blob:; ` +
    "worker-src 'none'; base-uri 'none'; form-action 'none'";
  const inner = `<!DOCTYPE html><body style="margin: 0"><script nonce="${nonce}">{${START}}</script>`;
  const quoted = inner.replaceAll('&', '&amp;').replaceAll('"', '&quot;');
  return (
    `<!DOCTYPE html><meta http-equiv="Content-Security-Policy" content="${policy}">` +
    '<meta http-equiv="x-dns-prefetch-control" content="off">' +
    '<html style="height: 100%"><body style="margin: 0; height: 100%">' +
    `<iframe sandbox="allow-scripts" title="Chart" style="${FILL}" srcdoc="${quoted}"></iframe>`
  );
}

/** A frame may not download, so the page saves its picture, and only just after the user has clicked. */
function save(png: string, name: string): void {
  if (!png.startsWith(`${PNG}iVBORw0KGgo`) || navigator.userActivation?.isActive === false) {
    return;
  }
  const bytes = Uint8Array.from(atob(png.slice(PNG.length)), each => each.charCodeAt(0));
  const link = document.createElement('a');
  link.href = URL.createObjectURL(new Blob([bytes], { type: 'image/png' }));
  link.download = `${name.replace(/[^\p{L}\p{N} _-]/gu, '_').slice(0, 100) || 'chart'}.png`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Shows `chart` in `parent`. `load` gives a script's source. Returns a function that removes the chart. */
export function drawChart(
  parent: HTMLElement,
  chart: string,
  load: (script: Script) => Promise<string>,
): () => void {
  const script = chart.startsWith('{"library":"plotly"') ? 'plotly' : 'vega';
  const frame = document.createElement('iframe');
  let port: MessagePort | undefined;

  function onRequest({ data }: MessageEvent): void {
    if (Number.isFinite(data?.height)) {
      frame.style.height = `${Math.min(Math.max(data.height, MIN_HEIGHT), MAX_HEIGHT)}px`;
    } else if (typeof data?.png === 'string' && typeof data.name === 'string') {
      save(data.png, data.name);
    }
  }

  // A frame loads afresh whenever its cell is moved, and then asks again.
  async function onReady({ source, ports: [asker] }: MessageEvent): Promise<void> {
    if (!asker || !frame.contentWindow?.length || source !== frame.contentWindow[0]) {
      return;
    }
    port?.close();
    port = asker;
    asker.onmessage = onRequest;
    try {
      asker.postMessage({ script: await load(script), chart } satisfies Order);
    } catch (error) {
      parent.textContent = `[sandbox] The chart's library did not load (${error}). Reload the page.`;
    }
  }

  window.addEventListener('message', onReady);
  frame.title = 'Chart';
  frame.setAttribute('sandbox', 'allow-scripts');
  frame.style.cssText = `${FILL}; height: ${FIRST_HEIGHT[script]}px; background: white`;
  // eslint-disable-next-line no-restricted-syntax -- This markup is ours, and holds nothing of the chart.
  frame.srcdoc = documents();
  parent.replaceChildren(frame);
  return () => {
    window.removeEventListener('message', onReady);
    port?.close();
    frame.remove();
  };
}
