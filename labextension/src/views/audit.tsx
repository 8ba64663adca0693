/** The audit log's part of the panel: its badge, its filter, the list and the selection's details. */

import { checkIcon, downloadIcon, HTMLSelect, redoIcon, searchIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useRef, useState } from 'react';

import * as actions from '../actions';
import type { Filter } from '../api-types';
import type { AppActions } from '../app-actions';
import { inert } from '../format';
import { warningIcon } from '../icons';
import type { KernelModel } from '../kernel-model';
import type { PanelModel } from '../panel-model';
import { Alert, IconButton, Placeholder } from './components';
import { Details } from './details';
import { RecordTree } from './record-tree';

const TYPING_PAUSE = 250; // Milliseconds. Each search reads the whole log.
const KINDS: Record<string, Filter> = {
  All: {},
  Blocked: { verdict: 'denied' },
  Files: { type: 'file' },
  Commands: { type: 'exec' },
  Network: { type: 'net' },
  Limits: { type: 'limit' },
  Outputs: { type: 'output' },
  Policy: { type: 'policy' },
  Sandbox: { type: 'sandbox' },
};
const VERDICTS = {
  intact: ['Verified', 'safe'],
  crashed: ['Ended abruptly', 'warning'],
  unproven: ['Unproven', 'warning'],
  tampered: ['Tampered', 'denied'],
} as const;

function Badge({ kernel }: { kernel: KernelModel }): React.JSX.Element {
  const { verdict, verifyError } = kernel;
  const [label, tone] = verdict
    ? VERDICTS[verdict.status]
    : verifyError
      ? ['Not verified', 'warning']
      : ['Verifying…', 'quiet'];
  const icon = tone === 'safe' ? checkIcon : warningIcon;
  return (
    <button
      className="jp-Sandbox-badge"
      data-tone={tone}
      title={`${inert(verdict?.text ?? verifyError ?? '')} Click to verify again.`}
      onClick={() => actions.verify(kernel)}
    >
      {tone !== 'quiet' && <icon.react tag="span" className="jp-Sandbox-icon" />}
      {label}
    </button>
  );
}

function Search({ model }: { model: PanelModel }): React.JSX.Element {
  const { filter } = model;
  const [text, setText] = useState(filter.text ?? '');
  // The box follows only a filter that was set elsewhere. Its own comes back late, when more has been typed.
  const own = useRef(filter);
  const apply = (next: Filter) => model.setFilter((own.current = next));
  useEffect(() => {
    if (model.filter !== own.current) {
      setText(model.filter.text ?? '');
    }
  }, [filter]);
  useEffect(() => {
    const changed = () => text !== (model.filter.text ?? '') && apply({ ...model.filter, text });
    const timer = setTimeout(changed, TYPING_PAUSE);
    return () => clearTimeout(timer);
  }, [text]);
  const kind = Object.entries(KINDS).find(
    ([, each]) => each.type === filter.type && each.verdict === filter.verdict,
  );
  return (
    <div className="jp-Sandbox-search" role="search">
      <label>
        <input
          type="search"
          aria-label="Search the audit log"
          placeholder="Search"
          maxLength={500}
          spellCheck={false}
          value={text}
          onChange={event => setText(event.target.value)}
        />
        <searchIcon.react tag="span" className="jp-Sandbox-icon" />
      </label>
      <HTMLSelect
        aria-label="Kind of record"
        value={kind?.[0]}
        options={Object.keys(KINDS)}
        onChange={event => apply({ ...KINDS[event.target.value], text })}
      />
    </div>
  );
}

export function Audit(props: { model: PanelModel; kernel: KernelModel; app: AppActions }): React.JSX.Element {
  const { model, kernel, app } = props;
  const cache = model.cache ?? kernel.cache;
  const selected = model.selected && model.layout.find(model.selected);
  return (
    <section className="jp-Sandbox-audit" aria-label="Audit log">
      <div className="jp-Sandbox-bar">
        <h2 className="jp-Sandbox-fill">Audit log</h2>
        {kernel.cache.canRedo && (
          <IconButton
            icon={redoIcon}
            label="Redo the file changes that were undone"
            onClick={() => actions.undo(kernel, { redo: true }, app)}
          />
        )}
        <Badge kernel={kernel} />
        <IconButton
          icon={downloadIcon}
          label="Export the audit log"
          onClick={() => actions.exportLog(kernel)}
        />
      </div>
      <Search model={model} />
      {kernel.verdict?.status === 'tampered' && <Alert tone="denied">{inert(kernel.verdict.text)}</Alert>}
      {cache.error && cache.error !== kernel.error && !kernel.logRemoved && (
        <Alert tone="denied">{cache.error}</Alert>
      )}
      {!cache.loaded && !cache.error && (
        <Placeholder>Reading the log…{cache.seq > 0 && ` ${cache.seq.toLocaleString()} records`}</Placeholder>
      )}
      {cache.loaded && !cache.error && cache.groups.length === 0 && (
        <Placeholder>{model.filtering ? 'No records match.' : 'There are no records yet.'}</Placeholder>
      )}
      {cache.loaded && cache.groups.length > 0 && (
        <RecordTree
          key={JSON.stringify(cache.filter)}
          model={model}
          kernel={kernel}
          cache={cache}
          app={app}
        />
      )}
      {selected && <Details item={selected} model={model} kernel={kernel} cache={cache} app={app} />}
    </section>
  );
}
