/** Shows the selected cell or record in full, with its actions. */

import { closeIcon } from '@jupyterlab/ui-components';
import React from 'react';

import * as actions from '../actions';
import type { AuditRecord } from '../api-types';
import type { AppActions } from '../app-actions';
import { rewindBefore } from '../checkpoint-actions';
import { timeOfDay, inert } from '../format';
import type { KernelModel } from '../kernel-model';
import type { Item } from '../list-layout';
import type { LogCache } from '../log-cache';
import type { PanelModel } from '../panel-model';
import { headingOf } from '../record-labels';
import { Alert, IconButton, useRequest } from './components';
import { canGoTo, offerFor } from './record-tree';

const UNLISTED = new Set([
  'v',
  'seq',
  'time',
  'type',
  'cell',
  'source',
  'prev',
  'tag',
  'hash',
  'code',
  'clipped',
  'allow_rule',
]);

function Fields({ record }: { record: AuditRecord }): React.JSX.Element {
  const fields = Object.entries(record).filter(([name, value]) => !UNLISTED.has(name) && value !== null);
  return (
    <dl>
      {fields.map(([name, value]) => (
        <React.Fragment key={name}>
          <dt>{inert(name)}</dt>
          <dd>{inert(value)}</dd>
        </React.Fragment>
      ))}
      <dt>seen by</dt>
      <dd>{record.source === 'host' ? 'the host' : 'the guest, which could lie'}</dd>
    </dl>
  );
}

export function Details(props: {
  item: Item;
  model: PanelModel;
  kernel: KernelModel;
  cache: LogCache;
  app: AppActions;
}): React.JSX.Element {
  const { item, model, kernel, cache, app } = props;
  const { group } = item;
  const { cell } = group;
  const row = item.row < 0 ? undefined : cache.row(group, item.row);
  const seq = item.row < 0 ? (group.start ?? group.first) : row?.seq;
  // A row is fetched again only if the server shortened it for the list.
  const { answer, error } = useRequest(`${kernel.id} ${seq}`, async () =>
    seq === undefined || (row && !row.clipped) ? row : kernel.api.record(kernel.id, seq),
  );
  const record = answer ?? row;
  const button = (label: string, act: () => unknown) => (
    <button className="jp-Sandbox-link" onClick={act}>
      {label}
    </button>
  );
  return (
    <section className="jp-Sandbox-details" aria-label="Details">
      <div className="jp-Sandbox-bar">
        <h2>{row ? `Record ${row.seq.toLocaleString()}` : headingOf(group)}</h2>
        <span className="jp-Sandbox-name">{timeOfDay(row?.time ?? group.time)}</span>
        <IconButton icon={closeIcon} label="Close the details" onClick={() => model.select(null)} />
      </div>
      <div className="jp-Sandbox-links">
        {row && offerFor(kernel, row) && button('Allow…', () => actions.allowBlocked(kernel, row, group))}
        {cell !== null &&
          group.counts.files &&
          button('Review or undo changes…', () => actions.reviewChanges(kernel, cell, app))}
        {cell !== null &&
          !row &&
          kernel.hasCheckpoints &&
          button('Rewind…', () => rewindBefore(kernel, () => group, app))}
        {canGoTo(model, group) && button('Go to cell', () => app.goTo(group))}
      </div>
      <div className="jp-Sandbox-fields" tabIndex={0}>
        {error && <Alert tone="denied">{error}</Alert>}
        {typeof record?.code === 'string' && record.code && <pre>{inert(record.code, '\n\t')}</pre>}
        {record && (row || cell === null) && <Fields record={record} />}
        {Boolean(answer?.clipped) && <p className="jp-Sandbox-quiet">Shortened. The export has all of it.</p>}
      </div>
    </section>
  );
}
