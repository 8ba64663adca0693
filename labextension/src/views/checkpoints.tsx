/** The panel's list of a kernel's checkpoints, newest first. */

import { addIcon, caretDownIcon, caretRightIcon, closeIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';

import type { AppActions } from '../app-actions';
import * as actions from '../checkpoint-actions';
import { holds, nameOfCheckpoint, placeOfCheckpoint, timeOfCheckpoint, wayBack } from '../checkpoint-model';
import { inert, size } from '../format';
import { rewindIcon } from '../icons';
import type { KernelModel } from '../kernel-model';
import { titleOf } from '../record-labels';
import { Alert, IconButton } from './components';

function List({ kernel, app }: { kernel: KernelModel; app: AppActions }): React.JSX.Element {
  const checkpoints = [...(kernel.saved?.checkpoints ?? [])].reverse();
  const runs = new Map(kernel.cache.groups.map(run => [run.cell, run]));
  return (
    <ul>
      {checkpoints.map(each => {
        const [name, run] = [nameOfCheckpoint(each), runs.get(each.cell)];
        const kept = each.automatic
          ? 'Automatic: it may be dropped to make room.'
          : 'Kept until you remove it.';
        return (
          <li key={each.id} title={`${name}: ${size(each.size)}. ${kept}`}>
            <span className="jp-Sandbox-fill">
              <bdi data-automatic={each.automatic}>{name}</bdi>{' '}
              <span className="jp-Sandbox-quiet">
                {each.label
                  ? placeOfCheckpoint(each)
                  : run && holds(each, each.cell) && <code>{titleOf(run)}</code>}
              </span>
            </span>
            <span className="jp-Sandbox-quiet">{timeOfCheckpoint(each)}</span>
            {kernel.hasCheckpoints && (
              <>
                <IconButton
                  icon={rewindIcon}
                  label={`Rewind to ${name}`}
                  onClick={() => actions.rewindTo(kernel, each, app)}
                />
                <IconButton
                  icon={closeIcon}
                  label={`Remove the checkpoint ${name}`}
                  onClick={() => actions.remove(kernel, each)}
                />
              </>
            )}
          </li>
        );
      })}
    </ul>
  );
}

export function Checkpoints(props: { kernel: KernelModel; app: AppActions }): React.JSX.Element | null {
  const { kernel, app } = props;
  const [open, setOpen] = useState(false);
  const { status } = kernel;
  const count = kernel.saved?.checkpoints.length ?? 0;
  if (!status && !count) {
    return null;
  }
  const [caret, back] = [open ? caretDownIcon : caretRightIcon, wayBack(kernel)];
  const note = kernel.savedError ?? inert(status?.checkpoints_note ?? '');
  const isLeftOut = kernel.hasCheckpoints && Boolean(note);
  return (
    <section className="jp-Sandbox-checkpoints" aria-label="Checkpoints">
      <div className="jp-Sandbox-bar">
        <button className="jp-Sandbox-fill" aria-expanded={open} onClick={() => setOpen(!open)}>
          <caret.react tag="span" className="jp-Sandbox-icon" />
          <h2>Checkpoints</h2>
          <span className="jp-Sandbox-name" title={note} data-tone={isLeftOut ? 'warning' : 'quiet'}>
            {status?.checkpoints === 'off' ? 'off' : count.toLocaleString()}
            {isLeftOut && ', not up to date'}
          </span>
        </button>
        {back && (
          <button className="jp-Sandbox-link" onClick={() => actions.rewindTo(kernel, back, app)}>
            Take Back…
          </button>
        )}
        {kernel.hasCheckpoints && (
          <IconButton icon={addIcon} label="Take a checkpoint" onClick={() => actions.take(kernel)} />
        )}
      </div>
      {open && note && <Alert tone="warning">{note}</Alert>}
      {open && count > 0 && <List kernel={kernel} app={app} />}
      {open && !count && !note && (
        <p className="jp-Sandbox-quiet">
          None yet.{status?.checkpoints === 'auto' && ' One is taken when the kernel is idle after a cell.'}
        </p>
      )}
    </section>
  );
}
