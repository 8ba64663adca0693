/** What each library's script does inside a chart's frame, beside drawing. */

import type { Chart, Request } from '../messages';

export interface Page {
  /** The element to draw in. */
  root: HTMLElement;
  /** Shows a line under the chart, once. */
  note(text: string): void;
  /** Asks the notebook's page to save a picture, given as a `data:` URL. */
  save(png: string, name: string): void;
}

export const REMOTE =
  'Withheld content that the browser would fetch. Load it in the cell and give it to the chart.';

/** Defines `showChart`, which the frame calls once no further script can run in it. */
export function offer(draw: (chart: Chart, page: Page) => Promise<void>): void {
  async function showChart(chart: string, send: (request: Request) => void): Promise<void> {
    const root = document.body.appendChild(document.createElement('div'));
    const noted = new Set<string>();
    function note(text: string): void {
      if (!noted.has(text)) {
        noted.add(text);
        const line = document.body.appendChild(document.createElement('div'));
        line.style.cssText = 'padding: 4px; font-family: monospace; background: #fdd';
        line.textContent = `[sandbox] ${text}`;
      }
    }
    document.body.style.cssText = 'margin: 0; display: flow-root; font: 13px sans-serif';
    // The policy would stop a link too, but the frame would then show an error in place of the chart.
    addEventListener(
      'click',
      event => {
        if (event.target instanceof Element && event.target.closest('a[*|href]')) {
          event.preventDefault();
          note('A link in a chart does not open.');
        }
      },
      true,
    );
    addEventListener('securitypolicyviolation', event => {
      if (['img-src', 'connect-src'].includes(event.effectiveDirective)) {
        note(REMOTE);
      }
    });
    try {
      await draw(JSON.parse(chart), { root, note, save: (png, name) => send({ png, name }) });
    } catch (error) {
      root.remove();
      note(`This chart cannot be drawn: ${error instanceof Error ? error.message : error}`);
    }
    // A browser does not run observers in a frame that is out of view.
    const measure = () => document.body.offsetWidth && send({ height: document.body.offsetHeight });
    measure();
    new ResizeObserver(measure).observe(document.body);
  }
  Object.assign(window, { showChart });
}
