/** Every log of this user's: running kernels, ended ones, and those of papermill and other programs. */

import { searchIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';

import { counted, inert, dateAndTime } from '../format';
import type { PanelModel } from '../panel-model';
import { nameOf } from '../record-labels';
import { Placeholder, useRequest } from './components';

const STATES = {
  live: ['running', 'safe'],
  closed: ['', 'quiet'],
  crashed: ['ended abruptly', 'warning'],
  damaged: ['damaged', 'denied'],
} as const;

export function LogList({ model }: { model: PanelModel }): React.JSX.Element {
  const { answer, error } = model.logs;
  const [text, setText] = useState('');
  const staged = useRequest('staged', () => model.api.stagedKernels()).answer?.kernels ?? [];
  if (!answer?.logs.length) {
    return answer ? (
      <Placeholder title="No audit logs">
        <p>Each sandboxed kernel writes one, whether JupyterLab, papermill or a script starts it.</p>
      </Placeholder>
    ) : (
      <Placeholder>{error ?? 'Loading…'}</Placeholder>
    );
  }
  const logs = answer.logs.filter(log =>
    [log.id, log.notebook, log.project].join('\n').toLowerCase().includes(text.toLowerCase()),
  );
  return (
    <>
      <div className="jp-Sandbox-search" role="search">
        <label>
          <input
            type="search"
            aria-label="Search the logs"
            placeholder="Notebook, project or id"
            value={text}
            onChange={event => setText(event.target.value)}
          />
          <searchIcon.react tag="span" className="jp-Sandbox-icon" />
        </label>
      </div>
      <div className="jp-Sandbox-logs">
        {logs.map(log => (
          <button
            key={log.id}
            title={inert(log.notebook ?? log.project ?? '')}
            onClick={() => model.pick(log)}
          >
            <strong>{nameOf(log)}</strong>
            <span data-tone={STATES[log.state][1]}>{STATES[log.state][0]}</span>
            <span className="jp-Sandbox-quiet">
              {log.started && `${dateAndTime(log.started)} · `}
              {counted(log.cells, 'cell')}
              {staged.some(each => each.id === log.id) && ' · has staged changes'}
            </span>
            <code className="jp-Sandbox-quiet">{log.id.slice(0, 8)}</code>
          </button>
        ))}
        {logs.length === 0 && <Placeholder>No logs match.</Placeholder>}
        {answer.more && (
          <Placeholder>
            These are the newest. <code>jupyter sandbox audit list</code> shows all.
          </Placeholder>
        )}
      </div>
    </>
  );
}
