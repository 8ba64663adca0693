/** The plugin: puts the panel, the indicator and the commands in JupyterLab or Notebook 7. */

import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, IToolbarWidgetRegistry } from '@jupyterlab/apputils';
import { IDefaultFileBrowser } from '@jupyterlab/filebrowser';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Poll } from '@lumino/polling';

import { Api } from './api';
import type { AppActions } from './app-actions';
import { addCommands } from './commands';
import { changingFiles } from './documents';
import { NotebookGuard } from './notebook-guard';
import { PanelModel } from './panel-model';
import type { SessionWidget } from './session-adapter';
import { Sessions } from './sessions';
import { Panel } from './views/panel';

const POLL_INTERVAL = 1_000;

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  toolbars: IToolbarWidgetRegistry,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  browser: IDefaultFileBrowser | null,
): void {
  const model = new PanelModel(new Api(app.serviceManager.serverSettings));
  const show = () => app.shell.activateById(panel.id);
  const appActions: AppActions = {
    services: app.serviceManager,
    goTo: group => sessions.goTo(group),
    run: command => void app.commands.execute(command),
    changingFiles: work => changingFiles(app, browser, work),
  };
  const sessions: Sessions = new Sessions(app, model, appActions, show);
  const panel: Panel = new Panel(model, appActions);
  const guards = new WeakMap<NotebookPanel, NotebookGuard>();

  app.shell.add(panel, 'right', { rank: 150, type: 'Sandbox' });
  restorer?.add(panel, panel.id);
  for (const factory of ['Notebook', 'ConsolePanel']) {
    toolbars.addFactory<SessionWidget>(factory, 'sandbox', widget => sessions.of(widget).indicator());
  }
  tracker.widgetAdded.connect((_, widget) => sessions.of(widget));
  tracker.widgetAdded.connect((_, widget) => guards.set(widget, new NotebookGuard(widget, model.api)));
  addCommands({ commands: app.commands, palette, model, app: appActions, guards, show });

  new Poll({
    name: 'jupyter-sandbox',
    frequency: { interval: POLL_INTERVAL, backoff: false },
    factory: async () => {
      sessions.tick();
      if (panel.isVisible) {
        void model.refresh();
      }
    },
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-sandbox:plugin',
  description: 'Shows what a sandboxed kernel did, and what it may do.',
  autoStart: true,
  requires: [INotebookTracker, IToolbarWidgetRegistry],
  optional: [ICommandPalette, ILayoutRestorer, IDefaultFileBrowser],
  activate,
};

export default plugin;
