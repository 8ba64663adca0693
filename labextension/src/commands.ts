/**
 * The palette's commands. Each acts on the notebook or console that the person is working in, whichever log
 * the panel shows. The panel's own buttons act on what it shows.
 */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { ICommandPalette } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';

import * as actions from './actions';
import type { AppActions } from './app-actions';
import * as checkpoints from './checkpoint-actions';
import { wayBack } from './checkpoint-model';
import type { KernelModel } from './kernel-model';
import { NotebookAdapter } from './notebook-adapter';
import type { NotebookGuard } from './notebook-guard';
import type { PanelModel } from './panel-model';

export function addCommands(options: {
  commands: JupyterFrontEnd['commands'];
  palette: ICommandPalette | null;
  model: PanelModel;
  app: AppActions;
  guards: WeakMap<NotebookPanel, NotebookGuard>;
  show: () => void;
}): void {
  const { commands, palette, model, app, guards, show } = options;

  /** Add a command that is enabled while `target` gives something for it to act on. */
  function add<T>(name: string, label: string, target: () => T, act: (target: NonNullable<T>) => unknown) {
    const execute = () => {
      const found = target();
      return found && act(found);
    };
    commands.addCommand(`sandbox:${name}`, { label, isEnabled: () => Boolean(target()), execute });
    palette?.addItem({ command: `sandbox:${name}`, category: 'Sandbox' });
  }

  const kernelIf = (holds: (kernel: KernelModel) => unknown) => () => {
    const kernel = model.session?.kernel;
    return kernel && holds(kernel) ? kernel : null;
  };
  const running = kernelIf(kernel => kernel.status);
  const logged = kernelIf(kernel => kernel.hasLog);
  const undone = kernelIf(kernel => kernel.cache.canRedo);
  const timed = (left: 'cell_left' | 'time_left') =>
    kernelIf(kernel => typeof kernel.status?.[left] === 'number');
  const notebook = () => (model.session instanceof NotebookAdapter ? model.session : null);
  const guard = () => {
    const panel = notebook()?.panel;
    return panel && guards.get(panel);
  };
  const changes = () => {
    const [kernel, run] = [logged(), notebook()?.runOf(notebook()?.panel.content.activeCell ?? null)];
    return kernel && run?.cell && run.counts.files ? { kernel, cell: run.cell } : null;
  };
  const codeCell = () => {
    const [adapter, cell] = [running() && notebook(), notebook()?.panel.content.activeCell];
    return adapter && cell?.model.type === 'code' ? { adapter, cell } : null;
  };
  const lastRewind = () => {
    const kernel = running();
    const to = kernel && wayBack(kernel);
    return to && { kernel, to };
  };
  const always = () => true;

  add('show', 'Show Sandbox Panel', always, show);
  add('logs', 'Show All Audit Logs', always, () => {
    model.list(true);
    show();
  });
  add('blocked', 'Show What the Sandbox Blocked', logged, () => {
    model.pick(null);
    model.setFilter({ verdict: 'denied' });
    show();
  });
  add('allow', 'Allow a Host…', running, actions.allow);
  add('extend-cell', 'Give the Running Cell More Time…', timed('cell_left'), kernel =>
    actions.extend(kernel, 'cell_timeout'),
  );
  add('extend-lifetime', 'Give the Sandbox More Time…', timed('time_left'), kernel =>
    actions.extend(kernel, 'lifetime'),
  );
  add('changes', 'Review or Undo This Cell’s File Changes…', changes, ({ kernel, cell }) =>
    actions.reviewChanges(kernel, cell, app),
  );
  add('redo', 'Redo File Changes That Were Undone…', undone, kernel => actions.redo(kernel, app));
  add('rewind', 'Rewind to Before This Cell…', codeCell, ({ adapter, cell }) => adapter.rewindBefore(cell));
  add('take-back', 'Take Back the Last Rewind…', lastRewind, ({ kernel, to }) =>
    checkpoints.rewindTo(kernel, to, app),
  );
  add('checkpoint', 'Take a Checkpoint of the Sandbox…', running, checkpoints.take);
  add('clear-mark', 'Clear the Sandbox’s Mark on This Notebook…', guard, found => found.clear());
  add('verify', 'Verify the Audit Log', logged, actions.verify);
  add('export', 'Export the Audit Log', logged, actions.exportLog);
  add('stop', 'Stop the Sandbox…', running, kernel => actions.stop(kernel, app));
}
