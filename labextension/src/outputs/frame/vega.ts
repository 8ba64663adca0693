/** Draws a Vega-Lite or Vega chart. Its expressions are interpreted, and never compiled to JavaScript. */

import * as vega from 'vega';
import { expressionInterpreter } from 'vega-interpreter';
import { compile, TopLevelSpec } from 'vega-lite';
import * as themes from 'vega-themes';
import { Handler } from 'vega-tooltip';

import { offer, Page, REMOTE } from './page';

interface Options {
  theme?: string;
  renderer?: 'svg' | 'canvas';
  actions?: boolean;
  formatLocale?: object;
  timeFormatLocale?: object;
}

const STYLE = `
  .vega-bindings { padding: 4px; }
  .vega-bind-name { display: inline-block; min-width: 8em; }
  .save { position: fixed; top: 4px; right: 4px; opacity: 0; }
  body:hover .save, .save:focus { opacity: 1; }
`;

/** It loads no data, follows no link, and shows only a picture that the chart carries. */
function closedLoader({ note }: Page): vega.Loader {
  function refuse(): Promise<never> {
    note(REMOTE);
    return Promise.reject(new Error('Refused'));
  }
  const sanitize = (href: string, { context }: { context?: string }) =>
    context === 'image' && href.startsWith('data:image/') ? Promise.resolve({ href }) : refuse();
  return { load: refuse, http: refuse, file: refuse, sanitize };
}

offer(async ({ library, spec }, page) => {
  const options = (spec.usermeta as { embedOptions?: Options } | undefined)?.embedOptions ?? {};
  const theme = Object.entries(themes).find(([name]) => name === options.theme)?.[1] as object | undefined;
  if (options.formatLocale) {
    vega.formatLocale(options.formatLocale);
  }
  if (options.timeFormatLocale) {
    vega.timeFormatLocale(options.timeFormatLocale);
  }
  const lite = library !== 'vega';
  const compiled = lite ? compile(spec as unknown as TopLevelSpec, { config: theme }).spec : spec;
  const view = new vega.View(vega.parse(compiled, lite ? {} : theme, { ast: true }), {
    expr: expressionInterpreter,
    loader: closedLoader(page),
    renderer: options.renderer === 'canvas' ? 'canvas' : 'svg',
    tooltip: new Handler().call,
  });
  // Vega reports an error in an expression or in the data to its logger, and draws nothing.
  Object.assign(view, { error: (error: unknown) => page.note(`This chart has an error: ${error}`) });
  document.head.appendChild(document.createElement('style')).textContent = STYLE;
  page.root.style.overflowX = 'auto';
  view.initialize(page.root);
  await (lite ? view : view.hover()).runAsync();
  if (options.actions !== false) {
    const button = document.body.appendChild(document.createElement('button'));
    button.className = 'save';
    button.textContent = 'Save as PNG';
    button.onclick = async () => page.save(await view.toImageURL('png', 2), 'visualization');
  }
});
