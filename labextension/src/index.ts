/** The plugin: puts the panel, the indicator and the commands in JupyterLab or Notebook 7. */

import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, IToolbarWidgetRegistry, Notification } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Poll } from '@lumino/polling';

import * as actions from './actions';
import { Api, Group } from './api';
import { Focus } from './focus';
import { Notebook } from './notebook';
import { Panel } from './views/panel';

const PACE = 1_000;

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  toolbars: IToolbarWidgetRegistry,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
): void {
  const focus = new Focus(new Api(app.serviceManager.serverSettings));
  const panel = new Panel(focus, { goTo, run: command => void app.commands.execute(command) });
  const notebooks = new WeakMap<NotebookPanel, Notebook>();

  function notebookOf(widget: NotebookPanel): Notebook {
    const notebook = notebooks.get(widget) ?? new Notebook(widget, focus.api, group => reveal(widget, group));
    notebooks.set(widget, notebook);
    return notebook;
  }

  function show(): void {
    app.shell.activateById(panel.id);
  }

  function reveal(widget: NotebookPanel, group?: Group): void {
    focus.follow(notebookOf(widget));
    focus.pick(null);
    if (group) {
      focus.setFilter({});
      focus.setOpen(group, true);
      focus.select({ first: group.first, row: -1 });
    }
    show();
  }

  async function goTo(cellId: string): Promise<void> {
    const path = focus.picked?.log.contents_path;
    const widget: unknown = path
      ? await app.commands.execute('docmanager:open', { path, kernelPreference: { shouldStart: false } })
      : focus.notebook?.panel;
    if (widget instanceof NotebookPanel) {
      await widget.revealed;
      if (!widget.isVisible) {
        app.shell.activateById(widget.id);
      }
      if (notebookOf(widget).goTo(cellId)) {
        return;
      }
    }
    Notification.info('That cell is not in the notebook any more.', { autoClose: 4_000 });
  }

  app.shell.add(panel, 'right', { rank: 150, type: 'Sandbox' });
  restorer?.add(panel, panel.id);
  toolbars.addFactory<NotebookPanel>('Notebook', 'sandbox', widget => notebookOf(widget).indicator());
  tracker.widgetAdded.connect((_, widget) => notebookOf(widget));
  tracker.currentChanged.connect((_, widget) => focus.follow(widget && notebookOf(widget)));
  focus.follow(tracker.currentWidget && notebookOf(tracker.currentWidget));

  new Poll({
    name: 'jupyter-sandbox',
    frequency: { interval: PACE, backoff: false },
    factory: async () => {
      tracker.forEach(widget => notebookOf(widget).tick());
      if (panel.isVisible && !focus.listing) {
        void focus.refresh();
      }
    },
  });

  const running = () => Boolean(focus.kernel?.status);
  const logged = () => Boolean(focus.kernel?.hasLog);
  const activeRun = () => focus.notebook?.kernel?.trail.runs.get(tracker.activeCell?.model.id ?? '');
  const command = (name: string, label: string, isEnabled: () => boolean, execute: () => unknown) => {
    app.commands.addCommand(`sandbox:${name}`, { label, isEnabled, execute: () => isEnabled() && execute() });
    palette?.addItem({ command: `sandbox:${name}`, category: 'Sandbox' });
  };
  const withKernel = (act: (kernel: NonNullable<Focus['kernel']>) => unknown) => () =>
    focus.kernel && act(focus.kernel);

  command('show', 'Show Sandbox Panel', () => true, show);
  command(
    'logs',
    'Show All Audit Logs',
    () => true,
    () => (focus.list(true), show()),
  );
  command('blocked', 'Show What the Sandbox Blocked', logged, () => {
    focus.list(false);
    focus.setFilter({ verdict: 'denied' });
    show();
  });
  command('allow', 'Allow a Host…', running, withKernel(actions.allow));
  command(
    'extend-cell',
    'Give the Running Cell More Time…',
    () => typeof focus.kernel?.status?.cell_left === 'number',
    withKernel(kernel => actions.extend(kernel, 'cell_timeout')),
  );
  command(
    'extend-lifetime',
    'Give the Sandbox More Time…',
    () => typeof focus.kernel?.status?.time_left === 'number',
    withKernel(kernel => actions.extend(kernel, 'lifetime')),
  );
  command(
    'changes',
    'Review or Undo This Cell’s File Changes…',
    () => Boolean(activeRun()?.counts.files),
    () => {
      const [kernel, cell] = [focus.notebook?.kernel, activeRun()?.cell];
      return kernel && cell && actions.reviewChanges(kernel, cell);
    },
  );
  command(
    'redo',
    'Redo File Changes That Were Undone',
    logged,
    withKernel(kernel => actions.undo(kernel, { redo: true })),
  );
  command('verify', 'Verify the Audit Log', logged, withKernel(actions.verify));
  command('export', 'Export the Audit Log', logged, withKernel(actions.exportLog));
  command(
    'stop',
    'Stop the Sandbox…',
    running,
    withKernel(kernel => actions.stop(kernel, app.serviceManager)),
  );
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-sandbox:plugin',
  description: 'Shows what a sandboxed kernel did, and what it may do.',
  autoStart: true,
  requires: [INotebookTracker, IToolbarWidgetRegistry],
  optional: [ICommandPalette, ILayoutRestorer],
  activate,
};

export default plugin;
